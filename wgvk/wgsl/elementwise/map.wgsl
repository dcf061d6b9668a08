{# y = x. All arithmetic and rearranging is in the generated load. #}
$$ from "macros.wgsl" import names
fn run(group: u32, local: u32) {
    let item = group * {{ workgroup }}u + local;
    if item >= {{ u(plan.items) }} {
        return;
    }
$$ for step in range(plan.run)
    copy_step(item, {{ step }}u);
$$ endfor
}

fn copy_step(item: u32, step: u32) {
$$ for position in plan.index
    let at_{{ loop.index0 }} = {{ u(position) }};
$$ endfor
$$ if plan.dest.sizes[plan.run_dim] % plan.run != 0
    if at_{{ plan.run_dim }} >= {{ u(plan.dest.sizes[plan.run_dim]) }} {
        return;
    }
$$ endif
    y_store4({{ names("at", plan.index) }}x_load4({{ names("at", plan.index) }}));
}
