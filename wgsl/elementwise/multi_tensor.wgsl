{# yC_N = xC_N for several columns C of vectors, each of its own length.

   An invocation loads all of a column's values before it stores any, and reaches only its own
   four elements. So a vector may be computed from what it held. #}
fn run(group: u32, local: u32) {
    let item = group * {{ workgroup }}u + local;
$$ for count in counts
$$   set column = loop.index0
    if item < {{ u(count) }} {
$$   for n in results
        let x{{ n }} = x{{ column }}_{{ n }}_load4(item);
$$   endfor
$$   for n in results
        y{{ column }}_{{ n }}_store4(item, x{{ n }});
$$   endfor
    }
$$ endfor
}
