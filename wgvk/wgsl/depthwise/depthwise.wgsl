{# y[line, o, c] = sum over tap and s of x[line, tap, o * stride + s * dilation, c] * w[tap, s, c].

   `line` stands for the batch and the outer spatial dims, and `tap` for the window along those.
   An invocation computes `span` neighbours of four channels, and loads each input once. #}
$$ from "macros.wgsl" import names, unflatten with context
$$ set V = "vec4<%s>" % T
fn run(group: u32, local: u32) {
    let item = group * {{ workgroup }}u + local;
    if item >= {{ u(product(counts)) }} {
        return;
    }
{{ unflatten("at", "item", counts) }}
$$ set line = names("at", counts[:-2])
$$ set channels = "at_%d" % (counts | length - 1)
    let first = at_{{ counts | length - 2 }} * {{ span }}u;
$$ for o in range(span)
    var sum{{ o }} = {{ V }}();
$$ endfor
    for (var tap = 0u; tap < {{ u(taps) }}; tap++) {
$$ for offset in offsets
        let x{{ offset }} = x_load4({{ line }}tap, first * {{ stride }}u + {{ offset }}u, {{ channels }});
$$ endfor
$$ for s in range(width)
        let w{{ s }} = w_load4(tap, {{ s }}u, {{ channels }});
$$   for o in range(span)
        sum{{ o }} += x{{ o * stride + s * dilation }} * w{{ s }};
$$   endfor
$$ endfor
    }
$$ for o in range(span)
    if first + {{ o }}u < {{ u(length) }} {
        y_store4({{ line }}first + {{ o }}u, {{ channels }}, sum{{ o }});
    }
$$ endfor
}
