{# Declares NAME_0, NAME_1, ...: the index at a row-major position. #}
$$ macro unflatten(name, position, sizes)
$$   for size in sizes
$$     set inner = product(sizes[loop.index:])
    let {{ name }}_{{ loop.index0 }} = {{ position }}{{ " / " ~ u(inner) if inner != 1 else "" }}{{ "" if loop.first else " % " ~ u(size) }};
$$   endfor
$$ endmacro

{# The same names as arguments, each with its comma. #}
{$ macro names(name, sizes) $}{$ for _ in sizes $}{{ name }}_{{ loop.index0 }}, {$ endfor $}{$ endmacro $}

{# Declares `down` and `across`: an invocation's place in a grid of register tiles. If `is_paired`,
   neighbours share a column and the next pair their rows, so that NVIDIA serves both kinds of
   vector loads from workgroup memory at twice the rate. #}
$$ macro place_in_tile(downs, acrosses, is_paired)
$$   if is_paired
    let across = local / 2u % {{ acrosses }}u;
    let down = local / {{ 2 * acrosses }}u % {{ downs // 2 }}u * 2u + local % 2u;
$$   else
    let across = local % {{ acrosses }}u;
    let down = local / {{ acrosses }}u % {{ downs }}u;
$$   endif
$$ endmacro

{# Makes `total` the sum of all the workgroup's, through `partial` from `start` on.
   It holds at any subgroup size, however invocations are dealt to subgroups. #}
$$ macro sum_by_subgroups(total, start=0)
$$   set subgroup, count = subgroups()
    {
        let sum = subgroupAdd({{ total }});
        if local == subgroupMin(local) {
            partial[{{ start }}u + {{ subgroup }}] = sum;
        }
        workgroupBarrier();
        {{ total }} = partial[{{ start }}u];
        for (var other = 1u; other < {{ count }}; other++) {
            {{ total }} += partial[{{ start }}u + other];
        }
    }
$$ endmacro
