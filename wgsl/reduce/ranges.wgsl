{# y[..., i, ...] = the total of level0[..., start:end, ...] along `dim`, for each i's own range.

   An element of each later level is the total of a `block` of the one before. A range takes its
   ragged ends from one level, and leaves the whole blocks between them to the next. #}
$$ from "macros.wgsl" import names, unflatten with context
$$ macro add(level, first, end)
    for (var k = {{ first }}; k < {{ end }}; k++) {
        let term = level{{ level }}_load4({$ for _ in counts $}{{ "k" if loop.index0 == dim else "at_%d" % loop.index0 }}, {$ endfor $});
        total = {{ apply(code, dtype, "total", "term") }};
    }
$$ endmacro
fn run(group: u32, local: u32) {
    let item = group * {{ workgroup }}u + local;
    if item >= {{ u(product(counts)) }} {
        return;
    }
{{ unflatten("at", "item", counts) }}
    var end = min(u32(end_load({{ names("at", counts[:-1]) }})), {{ u(length) }});
    var start = min(u32(start_load({{ names("at", counts[:-1]) }})), end);
    var total = vec4<{{ dtype.wgsl }}>({{ literal(identity, dtype) }});
$$ for level in range(levels - 1)
    let head{{ level }} = min((start + {{ block - 1 }}u) / {{ block }}u * {{ block }}u, end);
    let tail{{ level }} = max(end / {{ block }}u * {{ block }}u, head{{ level }});
{{ add(level, "start", "head%d" % level) }}{{ add(level, "tail%d" % level, "end") }}
    start = head{{ level }} / {{ block }}u;
    end = tail{{ level }} / {{ block }}u;
$$ endfor
{{ add(levels - 1, "start", "end") }}
    y_store4({{ names("at", counts) }}total);
}
