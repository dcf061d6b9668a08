{# y0 = x0, y1 = x1, ... All arithmetic and rearranging is in the generated loads. #}
$$ macro place(dim=none, position="")
{$ for _ in plan.place $}{{ position if loop.index0 == dim else "at_%d" % loop.index0 }}, {$ endfor $}
$$ endmacro
fn run(group: u32, local: u32) {
    let item = group * {{ workgroup }}u + local;
    if item >= {{ u(plan.items) }}{{ " || " ~ has_failed() if stops_at_fault }} {
        return;
    }
$$ for position in plan.place
    let at_{{ loop.index0 }} = {{ u(position) }};
$$ endfor
$$ if plan.last is not none
    if at_{{ plan.place | length - 1 }} > {{ u(plan.last) }} {
        return;
    }
$$ endif
{# All loads come before the stores, so that a compiler shares what they have in common. #}
$$ if plan.across == plan.lanes
$$   for n in results
    let x{{ n }} = x{{ n }}_load4({{ place() | trim }});
$$   endfor
$$   for n in results
    y{{ n }}_store4({{ place() | trim }} x{{ n }});
$$   endfor
$$ else
$$   set length = u(plan.dest.sizes[plan.lanes])
$$   for k in range(4)
$$     for n in results
    let x{{ n }}_{{ k }} = x{{ n }}_load4({{ place(plan.lanes, "min(4u * at_%d + %du, %s - 1u)" % (plan.lanes, k, length)) | trim }});
$$     endfor
$$   endfor
$$   for k in range(4)
    if 4u * at_{{ plan.across }} + {{ k }}u < {{ u(plan.dest.sizes[plan.across]) }} {
$$     for n in results
        y{{ n }}_store4({{ place(plan.across, "4u * at_%d + %du" % (plan.across, k)) | trim }} vec4({$ for i in range(4) $}x{{ n }}_{{ i }}[{{ k }}], {$ endfor $}));
$$     endfor
    }
$$   endfor
$$ endif
}
