{# y[line, o, c] = sum over tap and s of x[line, tap, o * stride + s * dilation, c] * w[tap, s, c].

   `line` stands for the batch and the outer spatial dims, and `tap` for the window along those.
   An invocation computes `span` neighbours of four channels, and loads each input once.
   If `mixed` is 4, the lanes of x are four inputs that all of the four outputs take. #}
$$ from "macros.wgsl" import names with context
fn run(group: u32, local: u32) {
    let item = group * {{ workgroup }}u + local;
    if item >= {{ u(items) }} {
        return;
    }
$$ for position in place[:-2]
    let at_{{ loop.index0 }} = {{ u(position) }};
$$ endfor
$$ set line = names("at", place[:-2])
    let first = {{ u(place[-2]) }} * {{ span }}u;
    let channels = {{ u(place[-1]) }};
$$ for o in range(span)
    var sum{{ o }} = vec4<{{ T }}>();
$$ endfor
    for (var tap = 0u; tap < {{ u(taps) }}; tap++) {
$$ for offset in offsets
        let x{{ offset }} = x_load4({{ line }}tap, first * {{ window.stride }}u + {{ offset }}u, channels);
$$ endfor
$$ for s in range(window.size)
$$   for q in range(mixed)
        let w{{ s }}_{{ q }} = w_load4(tap, {{ s * mixed + q }}u, channels);
$$     for o in range(span)
        sum{{ o }} += x{{ o * window.stride + s * window.dilation }}{{ "[%d]" % q if mixed > 1 }} * w{{ s }}_{{ q }};
$$     endfor
$$   endfor
$$ endfor
    }
$$ for o in range(span)
    if first + {{ o }}u < {{ u(length) }} {
        y_store4({{ line }}first + {{ o }}u, channels, sum{{ o }});
    }
$$ endfor
}
