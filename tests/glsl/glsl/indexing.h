// Where the elements of a channels-packed texel lie in contiguous order. Sizes are (W, H, C, N).
#define GROUPS_OF_4(x) (((x) + 3) / 4)

ivec4 texel_to_whcn(const ivec3 texel, const ivec4 sizes) {
  const int depth = GROUPS_OF_4(sizes.z);
  return ivec4(texel.xy, 4 * (texel.z % depth), texel.z / depth);
}

int contiguous_index(const ivec4 at, const ivec4 sizes) {
  return at.x + sizes.x * (at.y + sizes.y * (at.z + sizes.z * at.w));
}
