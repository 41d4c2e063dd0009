// The dot products of each token with a few rows of the head.
#include "launch.cuh"

namespace fastalign::cuda {

// A warp for each product. A lane owns the same columns wherever the rows lie, so the bits are too.
template <class T>
__global__ void __launch_bounds__(kThreads)
    dot_rows_kernel(Matrix left, Matrix table, const int64_t* ids, int64_t width, float* out) {
  const int64_t entry = thread_in_grid() / kLanes;
  const bool real = entry < left.rows * width;
  float sum = 0;
  if (const int64_t id = real ? ids[entry] : -1; id >= 0) {
    const T* own = static_cast<const T*>(left.data) + entry / width * left.stride;
    const T* row = static_cast<const T*>(table.data) + id * table.stride;
#pragma unroll 8
    for (int i = threadIdx.x % kLanes; i < left.columns; i += kLanes) {
      sum = fmaf(float(own[i]), float(row[i]), sum);
    }
  }
  sum = warp_reduce(sum, Add());
  if (real && threadIdx.x % kLanes == 0) out[entry] = sum;
}

void dot_rows(Stream stream, const Matrix& left, const Matrix& table, const int64_t* ids,
              int64_t width, float* out) {
  with_type(table.dtype, [&](auto element) {
    launch("dot_rows", dot_rows_kernel<decltype(element)>, blocks_for(left.rows * width, kWarps),
           stream, left, table, ids, width, out);
  });
}

}  // namespace fastalign::cuda
