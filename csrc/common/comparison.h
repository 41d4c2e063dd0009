// The arguments of the divergences' kernels. fastalign/backends/divergence.py describes each one.
#pragma once

#include "arguments.h"

namespace fastalign::divergence {

enum Kind { kForwardKl, kReverseKl, kJsd };
enum GapRow { kMaxT, kMaxZ, kSumT, kSumZ, kExcess, kByT, kByZ, kSpread, kGapRows };
// The constants start with kMaxT and kMaxZ too.
enum ConstantRow { kLogSumT = kMaxZ + 1, kLogSumZ, kShift, kCentre, kFactor, kConstantRows };
enum MixRow { kMixture, kStudentKl, kMixRows };

// Below this gap, a difference of two exponentials is taken from expm1.
constexpr float kNear = 0.35f;

struct Model {
  Matrix hidden;  // with no data for a side that is only ever stored
  float scale, softcap;
};

struct Comparison {
  Model student, teacher;
  const float* inverse_temperature;
  int64_t tokens;
  int kind;
  float jsd_weight;
};

// Strides count elements.
struct Stored {
  void* data;
  Dtype dtype;
  int64_t columns, row_stride, column_stride;
  const int64_t* rows;  // null for each token's own
};

// A product if `weight` has data, and otherwise `stored`.
struct Piece {
  Matrix weight;
  const float* bias;  // may be null
  Matrix keep;        // may have no data
  Stored stored;

  FASTALIGN_INLINE int64_t columns() const { return weight.data ? weight.rows : stored.columns; }
};

}  // namespace fastalign::divergence
