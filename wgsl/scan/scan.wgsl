{# y[row, k] = x[row, 0] combined with x[row, 1] and so on up to x[row, k].

   `slices` invocations share a row, and take four elements each in every trip. They learn the
   total of those before them in a few rounds, each of which reaches four times as far.
   With `by_columns`, neighbours take different rows. #}
$$ set T = dtype.wgsl
$$ set rows_per_group = workgroup // slices
$$ set apart = rows_per_group if by_columns else 1
$$ set rounds = slices.bit_length() // 2
$$ if slices > 1
var<workgroup> totals: array<array<{{ T }}, {{ workgroup }}>, {{ rounds + 1 }}>;
$$ endif

fn join(before: {{ T }}, after: {{ T }}) -> {{ T }} {
    let a = vec4(before);
    let b = vec4(after);
    return ({{ apply(code, dtype, "a", "b") }}).x;
}

fn run(group: u32, local: u32) {
    let slice = local / {{ apart }}u % {{ slices }}u;
    let row = group * {{ rows_per_group }}u + local {{ "%" if by_columns else "/" }} {{ rows_per_group if by_columns else slices }}u;
    var carried = {{ literal(identity, dtype) }};
    for (var first = 0u; first < {{ u(vectors) }}; first += {{ slices }}u) {
        let is_wanted = row < {{ u(rows) }} && first + slice < {{ u(vectors) }};
        var own = vec4({{ literal(identity, dtype) }});
        if is_wanted {
            own = x_load4(row, first + slice);
        }
$$ for k in range(1, 4)
        own[{{ k }}] = join(own[{{ k - 1 }}], own[{{ k }}]);
$$ endfor
        var total = own.w;
        var before = carried;
$$ if slices > 1
$$   for round in range(rounds)
        totals[{{ round }}][local] = total;
        workgroupBarrier();
$$     for back in range(4 ** round, [4 ** (round + 1), slices] | min, 4 ** round)
        if slice >= {{ back }}u {
            total = join(totals[{{ round }}][local - {{ back * apart }}u], total);
        }
$$     endfor
$$   endfor
        totals[{{ rounds }}][local] = total;
        workgroupBarrier();
        if slice > 0u {
            before = join(carried, totals[{{ rounds }}][local - {{ apart }}u]);
        }
        total = totals[{{ rounds }}][local + ({{ slices - 1 }}u - slice) * {{ apart }}u];
$$ endif
        carried = join(carried, total);
        if is_wanted {
            y_store4(row, first + slice, vec4({$ for k in range(4) $}join(before, own[{{ k }}]), {$ endfor $}));
        }
    }
}
