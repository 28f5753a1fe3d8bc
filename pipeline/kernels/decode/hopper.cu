// The two hottest decode kernels, as a lone stream needs them. Each takes a few microseconds, so each is launched
// while the one before it still runs, and fetches whatever does not depend on that one before it waits.
//
// No order of summing depends on the number of rows, so a sequence's bits never depend on its batch.

typedef unsigned short bf16;

constexpr unsigned ALL_LANES = 0xffffffff;
constexpr int WARPS = 8;   // that share the inner axis of a product
constexpr int AHEAD = 8;   // the loads that a thread has in flight, for each of its rows or for keys
constexpr int TILE = 16;   // a block's outputs, and its rows
constexpr int STEP = 32;   // the channels in one load of a warp
constexpr int CHUNK = 64;  // the neighbouring channels that go to one warp
constexpr int MOST_SHARES = 16;  // into which attention deals the keys

enum Activation { NONE, SILU, GELU, SWIGLU };

__device__ void let_next_launch() { asm volatile("griddepcontrol.launch_dependents;"); }

__device__ void wait_for_previous() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// The compiler would move a load that is marked read-only to after the wait.
__device__ uint4 load_weights(const bf16* from) {
  uint4 to;
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(to.x), "=r"(to.y), "=r"(to.z), "=r"(to.w)
               : "l"(from));
  return to;
}

__device__ void mma(float* sums, unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

__device__ bf16 narrow(float value) {
  bf16 rounded;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(rounded) : "f"(value));
  return rounded;
}

__device__ float widen(bf16 value) { return __uint_as_float(unsigned(value) << 16); }

__device__ float low(unsigned pair) { return __uint_as_float(pair << 16); }

__device__ float high(unsigned pair) { return __uint_as_float(pair & 0xffff0000); }

__device__ float squares_of(unsigned pair) { return low(pair) * low(pair) + high(pair) * high(pair); }

__device__ float squares_of(uint4 values) {
  return (squares_of(values.x) + squares_of(values.y)) + (squares_of(values.z) + squares_of(values.w));
}

__device__ float quad_sum(float value) {
  value += __shfl_xor_sync(ALL_LANES, value, 1);
  return value + __shfl_xor_sync(ALL_LANES, value, 2);
}

// Every product ends with these two. Their roundings are spelt out, so that no kernel fuses them differently.
__device__ float norm_scale(float squares, int channels, float eps) {
  return eps > 0 ? rsqrtf(__fadd_rn(__fdiv_rn(squares, channels), eps)) : 1;
}

__device__ float activated(float value, int activation) {
  if (activation == SILU || activation == SWIGLU) return __fdividef(value, __fadd_rn(1, __expf(-value)));
  if (activation == GELU) return __fmul_rn(value, fmaf(0.5f, erff(__fmul_rn(value, 0.70710678f)), 0.5f));
  return value;
}

__device__ float warp_sum(float value) {
  for (int distance = 16; distance; distance /= 2) value += __shfl_xor_sync(ALL_LANES, value, distance);
  return value;
}

// Four threads hold 32 channels, eight each. This leaves the first 16 in their x and y, and the rest in z and w.
__device__ uint4 in_sixteens(uint4 own) {
  const bool is_late = threadIdx.x & 2;
  const unsigned first = __shfl_xor_sync(ALL_LANES, is_late ? own.x : own.z, 2);
  const unsigned second = __shfl_xor_sync(ALL_LANES, is_late ? own.y : own.w, 2);
  return is_late ? uint4{first, second, own.z, own.w} : uint4{own.x, own.y, first, second};
}

// `Linear` in plain.py. A block makes 16 outputs of 16 rows, and loads straight into the tensor cores' operands.
// Those add 16 channels at a time with one rounding, so only which 16 go together matters, and not their order.
// The warps take chunks in turn, and their sums are then added in order. crowd.cu keeps to this order.
extern "C" __global__ void __launch_bounds__(32 * WARPS, 2)
    linear(const bf16* x, const bf16* weight, const bf16* bias, const bf16* residual, void* out, int rows,
           int length, int channels, int outputs, int taps, int dilation, int activation, int fp32, float eps) {
  __shared__ float partial_sums[WARPS][TILE][TILE + 4];
  __shared__ float partial_squares[WARPS][TILE];
  let_next_launch();
  const int warp = threadIdx.x / 32;
  const int quad = threadIdx.x % 32 / 4;
  const int within = threadIdx.x % 4;
  const int row_tiles = (rows + TILE - 1) / TILE;
  const int first_row = blockIdx.x % row_tiles * TILE;
  const int first_output = blockIdx.x / row_tiles * TILE;
  const int inner = taps * channels;
  auto own_start = [&](int i) { return (i / 2 * WARPS + warp) * CHUNK + i % 2 * STEP + within * 8; };
  const bf16* own_weights = weight + size_t(first_output + quad) * inner;
  const uint4 zeros = {0, 0, 0, 0};

  uint4 weights[AHEAD][2];
  auto fetch_weights = [&](int start) {
#pragma unroll
    for (int i = 0; i < AHEAD; ++i) {
      const int at = start + own_start(i);
      weights[i][0] = weights[i][1] = zeros;
      if (at < inner) {
        weights[i][0] = load_weights(own_weights + at);
        weights[i][1] = load_weights(own_weights + 8 * inner + at);
      }
    }
  };
  fetch_weights(0);
  // At the end, each thread finishes one output of one row.
  const int row = first_row + threadIdx.x / TILE;
  const int output = first_output + threadIdx.x % TILE;
  const float own_bias = bias ? widen(bias[output]) : 0;
  wait_for_previous();
  const bf16 own_residual = residual && row < rows ? __ldcg(residual + row * outputs + output) : 0;

  float sums[2][4] = {};
  float squares[2] = {};
  for (int start = 0; start < inner; start += AHEAD * WARPS * STEP) {
    if (start) fetch_weights(start);
    const bool is_short = start + AHEAD / 2 * WARPS * STEP >= inner;  // Its second half is all zeros.
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (first_row + 8 * half >= rows) continue;
      const int x_row = first_row + 8 * half + quad;
      // Each sequence's earlier rows stand before it.
      const bf16* own_x = x + (x_row + x_row / length * (taps - 1) * dilation) * channels;
      uint4 values[AHEAD];
#pragma unroll
      for (int i = 0; i < AHEAD; ++i) {
        const int at = start + own_start(i);
        const int skipped = dilation > 1 ? at / channels * (dilation - 1) * channels : 0;
        values[i] = zeros;
        if (at < inner && x_row < rows) values[i] = __ldcg((const uint4*)(own_x + at + skipped));
      }
#pragma unroll
      for (int i = 0; i < AHEAD; ++i) {
        if (half || (i == AHEAD / 2 && is_short)) break;
        weights[i][0] = in_sixteens(weights[i][0]);
        weights[i][1] = in_sixteens(weights[i][1]);
      }
#pragma unroll
      for (int i = 0; i < AHEAD; ++i) {
        if (i == AHEAD / 2 && is_short) break;
        const uint4 upper = weights[i][0], lower = weights[i][1], value = in_sixteens(values[i]);
        mma(sums[half], upper.x, lower.x, upper.y, lower.y, value.x, value.y);
        mma(sums[half], upper.z, lower.z, upper.w, lower.w, value.z, value.w);
        squares[half] += squares_of(values[i]);
      }
    }
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll
    for (int i = 0; i < 4; ++i) partial_sums[warp][8 * half + 2 * within + i % 2][quad + i / 2 * 8] = sums[half][i];
    squares[half] = quad_sum(squares[half]);
    if (within == 0) partial_squares[warp][8 * half + quad] = squares[half];
  }
  __syncthreads();

  float total = 0;
  float total_squares = 0;
#pragma unroll
  for (int other = 0; other < WARPS; ++other) {
    total += partial_sums[other][threadIdx.x / TILE][threadIdx.x % TILE];
    total_squares += partial_squares[other][threadIdx.x / TILE];
  }
  total = fmaf(total, norm_scale(total_squares, channels, eps), own_bias);
  const float neighbour = __shfl_xor_sync(ALL_LANES, total, 1);
  total = __fadd_rn(activated(total, activation), widen(own_residual));
  if (row >= rows) return;
  const int place = row * outputs + output;
  if (activation == SWIGLU) {
    if (output % 2 == 0) ((bf16*)out)[place / 2] = narrow(total * neighbour);
  } else if (fp32) {
    ((float*)out)[place] = total;
  } else {
    ((bf16*)out)[place] = narrow(total);
  }
}

// A head's channels, shared among the lanes of a warp.
template <int EACH>
struct alignas(2 * EACH) Slice {
  unsigned pairs[EACH / 2];

  __device__ void load(const bf16* head) {
    const unsigned* from = (const unsigned*)head + threadIdx.x % 32 * (EACH / 2);
    if constexpr (EACH == 4) {
      *(uint2*)pairs = __ldcg((const uint2*)from);
    } else {
      pairs[0] = __ldcg(from);
    }
  }

  __device__ float operator[](int i) const { return i % 2 ? high(pairs[i / 2]) : low(pairs[i / 2]); }
};

// `DecodeKernels.attend`. A block takes one head of one row. Runs of earlier keys are dealt into `shares`,
// which are summed apart. A lone stream has a warp for each share, and in a crowd each warp takes many.
template <int EACH>
__device__ void attend(const bf16* qkv, const bf16* gains, const float* frequencies, const long long* table,
                       bf16* out, int layer, int offset, int length, int layers, int heads, int key_heads,
                       int window, int ring, int shares, int stores, int reads, float eps) {
  constexpr int HEAD = 32 * EACH;
  __shared__ float partial_totals[MOST_SHARES][HEAD], peaks[MOST_SHARES], masses[MOST_SHARES];
  let_next_launch();
  const int warp = threadIdx.x / 32, warps = blockDim.x / 32, lane = threadIdx.x % 32;
  const int row = blockIdx.x / heads, head = blockIdx.x % heads;
  const int key_head = head / (heads / key_heads);
  const int width = key_heads * HEAD;
  const size_t stride = size_t(layers) * 2 * width;
  // The table comes from the host, and never from the kernel before.
  bf16* cache = (bf16*)table[row / length * 2] + layer * 2 * width + key_head * HEAD;
  const int position = int(table[row / length * 2 + 1]) + offset + row % length;
  float sines[EACH], cosines[EACH], own_gains[2][EACH];
#pragma unroll
  for (int i = 0; i < EACH; ++i) {
    sincosf(position * frequencies[lane * EACH + i], sines + i, cosines + i);
    for (int side = 0; side < 2; ++side) own_gains[side][i] = gains ? widen(gains[side * HEAD + lane * EACH + i]) : 1;
  }
  Slice<EACH> raw[2], value, keys[AHEAD] = {}, values[AHEAD] = {};
  auto fetch_keys = [&](int start) {
    int slot = start % ring;
#pragma unroll
    for (int j = 0; j < AHEAD; ++j) {
      keys[j] = values[j] = {};
      if (start + j < position) {
        keys[j].load(cache + slot * stride);
        values[j].load(cache + slot * stride + width);
      }
      if (++slot == ring) slot = 0;
    }
  };
  const int oldest = max(position + 1 - window, 0);
  // A lone row's earlier keys were stored before the last Triton kernel, which lets none start until it has waited.
  if (reads && stores) fetch_keys(oldest + AHEAD * warp);
  wait_for_previous();

  const bf16* own = qkv + size_t(row) * (heads * HEAD + 2 * width);
  raw[0].load(own + head * HEAD);
  raw[1].load(own + (heads + key_head) * HEAD);
  value.load(own + (heads + key_head) * HEAD + width);
  if (reads && !stores) fetch_keys(oldest + AHEAD * warp);

  float rotated[2][EACH];  // the query and the key, normed and with their rotary position
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    float squares = 0;
    for (int i = 0; i < EACH; ++i) squares += raw[side][i] * raw[side][i];
    const float scale = gains ? rsqrtf(warp_sum(squares) / HEAD + eps) : 1;
#pragma unroll
    for (int i = 0; i < EACH; ++i) {
      const float normed = raw[side][i] * scale * own_gains[side][i];
      const float partner = __shfl_xor_sync(ALL_LANES, normed, 16);
      rotated[side][i] = normed * cosines[i] + (lane < 16 ? -partner : partner) * sines[i];
    }
  }
  float own_score = 0;
#pragma unroll
  for (int i = 0; i < EACH; ++i) {
    const bf16 key = narrow(rotated[1][i]);
    rotated[0][i] *= rsqrtf(HEAD);
    own_score += rotated[0][i] * widen(key);
    if (stores && warp == 0 && head % (heads / key_heads) == 0) {
      bf16* slot = cache + position % ring * stride + lane * EACH + i;
      slot[0] = key;
      slot[width] = narrow(value[i]);
    }
  }
  if (!reads) return;

  // Every share starts from the row's own score, and the first counts its value.
  own_score = warp_sum(own_score);
#pragma unroll 1
  for (int share = warp; share < shares; share += warps) {
    float peak = own_score;
    float mass = share == 0;
    float total[EACH];
    for (int i = 0; i < EACH; ++i) total[i] = mass * value[i];
#pragma unroll 1
    for (int start = oldest + AHEAD * share; start < position; start += AHEAD * shares) {
      if (start > oldest + AHEAD * warp) fetch_keys(start);
      float scores[AHEAD];
      float higher = peak;
#pragma unroll
      for (int j = 0; j < AHEAD; ++j) {
        float score = 0;
        for (int i = 0; i < EACH; ++i) score = fmaf(rotated[0][i], keys[j][i], score);
        score = warp_sum(score);
        scores[j] = start + j < position ? score : -3e38f;
        higher = fmaxf(higher, scores[j]);
      }
      const float decay = __expf(peak - higher);
      peak = higher;
      mass = __fmul_rn(mass, decay);
      for (int i = 0; i < EACH; ++i) total[i] = __fmul_rn(total[i], decay);
#pragma unroll
      for (int j = 0; j < AHEAD; ++j) {
        const float weight = __expf(scores[j] - peak);
        mass = __fadd_rn(mass, weight);
        for (int i = 0; i < EACH; ++i) total[i] = fmaf(weight, values[j][i], total[i]);
      }
    }
    for (int i = 0; i < EACH; ++i) partial_totals[share][lane * EACH + i] = total[i];
    if (lane == 0) {
      peaks[share] = peak;
      masses[share] = mass;
    }
  }
  __syncthreads();

#pragma unroll 1
  for (int channel = threadIdx.x; channel < HEAD; channel += blockDim.x) {
    float peak = own_score, sum = 0, mass = 0;
    for (int share = 0; share < shares; ++share) peak = fmaxf(peak, peaks[share]);
    for (int share = 0; share < shares; ++share) {
      const float weight = __expf(peaks[share] - peak);
      sum = fmaf(weight, partial_totals[share][channel], sum);
      mass = fmaf(weight, masses[share], mass);
    }
    out[blockIdx.x * HEAD + channel] = narrow(sum / mass);
  }
}

#define ATTEND(HEAD)                                                                                        \
  extern "C" __global__ void __launch_bounds__(32 * MOST_SHARES) attend_##HEAD(                             \
      const bf16* qkv, const bf16* gains, const float* frequencies, const long long* table, bf16* out,      \
      int layer, int offset, int length, int layers, int heads, int key_heads, int window, int ring,        \
      int shares, int stores, int reads, float eps) {                                                       \
    attend<HEAD / 32>(qkv, gains, frequencies, table, out, layer, offset, length, layers, heads, key_heads, \
                      window, ring, shares, stores, reads, eps);                                            \
  }

ATTEND(64)
ATTEND(128)
