{# y[region, channel, row, column] = the mean of the samples in a bin, for four channels.

   `start`, `bin` and `count` give each region's corner, the size of its bins and their samples,
   along the width and then the height. A sample more than a pixel outside the image counts as 0. #}
$$ from "macros.wgsl" import unflatten with context
$$ set T = dtype.wgsl
$$ set V = "vec4<%s>" % T

// Some samples are dropped by comparing their places, which must therefore round as PyTorch's do.
fn kept_apart(x: {{ T }}) -> {{ T }} {
    return {{ apply("{fn.basic.fence}({0})", dtype, V ~ "(x)") }}.x;
}

struct Axis { origin: {{ T }}, bin: {{ T }}, count: {{ T }}, first: {{ T }}, taken: u32, length: u32 }

fn axis(region: u32, dim: u32, number: u32, length: u32, most: u32) -> Axis {
    let bin = bin_load(region, dim);
    let count = count_load(region, dim);
    let origin = kept_apart(start_load(region, dim) + kept_apart({{ T }}(number) * bin));
$$ if is_adaptive
    // Only those near the image, however large the region is.
    let first = max(floor((-1.0 - origin) * (count / bin) - 0.5), 0.0);
    let end = min(ceil(({{ T }}(length) - origin) * (count / bin) + 0.5), count);
    let taken = select(0u, min(u32(end - first), most), count > 0.0 && end > first);
    return Axis(origin, bin, count, first, taken, length);
$$ else
    return Axis(origin, bin, count, 0.0, most, length);
$$ endif
}

struct Tap { low: u32, high: u32, weight: {{ T }}, is_near: u32 }

fn tap(a: Axis, number: u32) -> Tap {
    let scaled = kept_apart((a.first + {{ T }}(number) + 0.5) * a.bin);
    let at = a.origin + kept_apart({{ apply("{fn.division.divide}({0}, {1})", dtype, V ~ "(scaled)", V ~ "(a.count)") }}.x);
    let within = clamp(at, 0.0, {{ T }}(a.length - 1u));
    let low = min(u32(within), a.length - 1u);
    return Tap(low, min(low + 1u, a.length - 1u), within - {{ T }}(low), u32(at >= -1.0 && at <= {{ T }}(a.length)));
}

fn run(group: u32, local: u32) {
    let item = group * {{ workgroup }}u + local;
    if item >= {{ u(product(places)) }} {
        return;
    }
{{ unflatten("at", "item", places) }}
    let number = image_load(at_0);
    let images = {{ u(sizes[0]) }};
    if !(number > -1.0 && number < {{ T }}(images)) {
        {{ fail(errors.OutOfRangeError, "a region names an image that is not in the batch") }}
    }
    let image = min(u32(max(number, 0.0)), images - 1u);
    let across = axis(at_0, 0u, at_2, {{ u(sizes[3]) }}, {{ u(most[0]) }});
    let down = axis(at_0, 1u, at_1, {{ u(sizes[2]) }}, {{ u(most[1]) }});
    let first = {{ turn }} * {{ share }}u;
    let end = min(first + {{ share }}u, across.taken * down.taken);
    var sum = {{ V }}();
    for (var sample = first; sample < end; sample++) {
        let h = tap(down, sample / across.taken);
        let w = tap(across, sample % across.taken);
$$ for row in ("low", "high")
        let {{ row }} = x_load4(image, at_3, h.{{ row }}, w.low) * (1.0 - w.weight) + x_load4(image, at_3, h.{{ row }}, w.high) * w.weight;
$$ endfor
        sum += select({{ V }}(), low * (1.0 - h.weight) + high * h.weight, (h.is_near & w.is_near) != 0u);
    }
    let mean = sum / max(across.count * down.count, 1.0);
$$ if takes_turns
$$   for lane in range(4)
$$     set place = "at_0, 4u * at_3 + %du, at_1, at_2" % lane
    if 4u * at_3 + {{ lane }}u < {{ u(sizes[1]) }} {
        if first == 0u {
            total_store({{ place }}, mean[{{ lane }}]);
        } else if first < end {
            total_store({{ place }}, total_load({{ place }}) + mean[{{ lane }}]);
        }
    }
$$   endfor
$$ else
    y_store4(at_0, at_3, at_1, at_2, mean);
$$ endif
}
