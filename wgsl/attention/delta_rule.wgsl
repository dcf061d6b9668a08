{# The gated delta rule. The columns of a state are independent, so an invocation takes one
   through all tokens, in registers. #}
$$ from "macros.wgsl" import unflatten with context
fn run(group: u32, local: u32) {
    let item = group * {{ workgroup }}u + local;
    if item >= {{ u(product(columns)) }} {
        return;
    }
{{ unflatten("at", "item", columns) }}
$$ for i in range(vectors)
    var state{{ i }} = first_load4(at_0, at_1, at_2, {{ i }}u);
$$ endfor
    for (var token = 0u; token < {{ u(tokens) }}; token++) {
        var recalled = vec4f();
$$ for i in range(vectors)
        let key{{ i }} = k_load4(at_0, at_1, token, {{ i }}u);
        state{{ i }} *= decay_load4(at_0, at_1, token, {{ i }}u);
        recalled += state{{ i }} * key{{ i }};
$$ endfor
        let error = v_load(at_0, at_1, token, at_2) - dot(recalled, vec4(1.0));
        let delta = error * beta_load(at_0, at_1, token);
$$ for i in range(vectors)
        state{{ i }} += key{{ i }} * delta;
$$ endfor
$$ for head in range(sharing)
        var sum{{ head }} = vec4f();
$$ for i in range(vectors)
        sum{{ head }} += state{{ i }} * q_load4(at_0, at_1 * {{ sharing }}u + {{ head }}u, token, {{ i }}u);
$$ endfor
        y_store(at_0, at_1, {{ u(depth + head * tokens) }} + token, at_2, dot(sum{{ head }}, vec4(1.0)));
$$ endfor
    }
$$ for row in range(depth)
    y_store(at_0, at_1, {{ row }}u, at_2, state{{ row // 4 }}[{{ row % 4 }}]);
$$ endfor
}
