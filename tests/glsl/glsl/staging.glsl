#version 450 core

#define PRECISION highp
#include "indexing.h"

layout(std430) buffer;

layout(set = 0, binding = 0, FORMAT) uniform PRECISION restrict writeonly IMAGE t_out;
layout(set = 0, binding = 1) buffer PRECISION restrict readonly Staging { SCALAR elements[]; };
layout(set = 0, binding = 3) uniform PRECISION restrict readonly Sizes { ivec4 sizes; };
layout(push_constant) uniform restrict Block { ivec3 limits; };

layout(local_size_x_id = 0, local_size_y_id = 1, local_size_z_id = 2) in;
layout(constant_id = 3) const int packed_dim = 0;
const ivec4 lane_step = ivec4(packed_dim == 0, packed_dim == 1, packed_dim == 2, 0);

void main() {
  const ivec3 texel = ivec3(gl_GlobalInvocationID);
  if (any(greaterThanEqual(texel, limits))) {
    return;
  }
  VECTOR value = VECTOR(0);
  for (int lane = 0; lane < 4; ++lane) {
    const ivec4 at = texel_to_whcn(texel, sizes) + lane * lane_step;
    if (at[packed_dim] < sizes[packed_dim]) {
      value[lane] = elements[contiguous_index(at, sizes)];
    }
  }
  imageStore(t_out, texel, value);
}
