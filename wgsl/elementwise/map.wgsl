{# y = x. All arithmetic and rearranging is in the generated load. #}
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
$$ if plan.across == plan.lanes
    y_store4({{ place() | trim }} x_load4({{ place() | trim }}));
$$ else
$$   set length = u(plan.dest.sizes[plan.lanes])
$$   for k in range(4)
    let x{{ k }} = x_load4({{ place(plan.lanes, "min(4u * at_%d + %du, %s - 1u)" % (plan.lanes, k, length)) | trim }});
$$   endfor
$$   for k in range(4)
    if 4u * at_{{ plan.across }} + {{ k }}u < {{ u(plan.dest.sizes[plan.across]) }} {
        y_store4({{ place(plan.across, "4u * at_%d + %du" % (plan.across, k)) | trim }} vec4(x0[{{ k }}], x1[{{ k }}], x2[{{ k }}], x3[{{ k }}]));
    }
$$   endfor
$$ endif
}
