{# For each of several sorted runs, keys[row, startN:][:lengthN], sets countN to how many of its
   keys are below `key`, or with or_equalN, not above it. The searches wait for memory together.
   The caller defines `row` and `key`, and startN, lengthN and or_equalN for each run N. #}
$$ macro bisect(runs, longest)
$$   for n in range(runs)
    var count{{ n }} = 0u;
$$   endfor
    for (var step = 1u << firstLeadingBit({{ u(longest) }} | 1u); step > 0u; step /= 2u) {
$$   for n in range(runs)
        let exists{{ n }} = count{{ n }} + step <= length{{ n }};
        let other{{ n }} = keys_load(row, select(0u, start{{ n }} + count{{ n }} + step - 1u, exists{{ n }}));
$$   endfor
$$   for n in range(runs)
        let is_before{{ n }} = (key > other{{ n }}) | (or_equal{{ n }} & (key == other{{ n }}));
        count{{ n }} += select(0u, step, exists{{ n }} & is_before{{ n }});
$$   endfor
    }
$$ endmacro
