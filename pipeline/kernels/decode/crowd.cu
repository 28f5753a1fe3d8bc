// The product of hopper.cu for many rows, with the very same bits. There, eight warps each sum every eighth
// chunk of channels. Here a warpgroup makes those eight sums one after another, over tiles in shared memory.

constexpr int PIECES = CHUNK / 8;  // of 16 bytes, in a row of a tile

// The tensor cores want each row's pieces shuffled by the row's number.
__device__ int piece_at(int row, int piece) { return row * PIECES + (piece ^ row % 8); }

__device__ void copy_piece(unsigned to, const bf16* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

__device__ unsigned long long descriptor(unsigned address) {
  return (address & 0x3ffff) >> 4 | 1ull << 16 | 64ull << 32 | 1ull << 62;
}

#define FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SIXTEEN(i) FOUR(i), FOUR(i + 4), FOUR(i + 8), FOUR(i + 12)
#define TO_15 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define TO_31 TO_15 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define TO_47 TO_31 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define TO_63 TO_47 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define WGMMA(OUTPUTS, SUMS, TILES, ...)                                                                     \
  __device__ void wgmma(float (&sums)[OUTPUTS / 2], unsigned long long x, unsigned long long weights) {      \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #OUTPUTS "k16.f32.bf16.bf16 {" SUMS "}, " TILES         \
                 ", 1, 1, 1, 0, 0;" : __VA_ARGS__ : "l"(x), "l"(weights) : "memory");                        \
  }

WGMMA(64, TO_31, "%32, %33", SIXTEEN(0), SIXTEEN(16))
WGMMA(128, TO_63, "%64, %65", SIXTEEN(0), SIXTEEN(16), SIXTEEN(32), SIXTEEN(48))

// Keeps the compiler from moving a use of the sums past this point, since the tensor cores write them later.
template <int COUNT>
__device__ void pin(float (&sums)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

__device__ int next_chunk(int chunk, int chunks) { return chunk + WARPS < chunks ? chunk + WARPS : chunk % WARPS + 1; }

__device__ unsigned pair_of(float first, float second) { return narrow(first) | unsigned(narrow(second)) << 16; }

__device__ void widen_eight(float* to, const bf16* from) {
  const uint4 all = __ldcg((const uint4*)from);
  const unsigned pairs[4] = {all.x, all.y, all.z, all.w};
#pragma unroll
  for (int i = 0; i < 8; ++i) to[i] = i % 2 ? high(pairs[i / 2]) : low(pairs[i / 2]);
}

// A warp makes 16 rows. The weights' rows are so ordered that a thread ends with runs of eight outputs.
template <int ROWS, int OUTPUTS, int STAGES>
__device__ void crowd(const bf16* x, const bf16* weight, const bf16* bias, const bf16* residual, void* out, int rows,
                      int length, int channels, int outputs, int taps, int dilation, int activation, int fp32,
                      float eps) {
  constexpr int AT_ONCE = 2 * ROWS / PIECES;  // the rows that the block copies with one instruction
  constexpr int ROW_BYTES = 2 * CHUNK, STAGE_BYTES = (ROWS + OUTPUTS) * ROW_BYTES;
  extern __shared__ __align__(1024) uint4 tiles[];
  let_next_launch();
  const int warp = threadIdx.x / 32, quad = threadIdx.x % 32 / 4, within = threadIdx.x % 4;
  const int warpgroup = __shfl_sync(ALL_LANES, warp / 4, 0);
  const int column_tiles = outputs / OUTPUTS, row_tiles = gridDim.x / column_tiles;
  // Neighbouring blocks share the larger operand, so that it is read from memory once.
  const int first_row = (rows > outputs ? blockIdx.x / column_tiles : blockIdx.x % row_tiles) * ROWS;
  const int first_output = (rows > outputs ? blockIdx.x % column_tiles : blockIdx.x / row_tiles) * OUTPUTS;
  const int inner = taps * channels, chunks = inner / CHUNK;

  const int copied_row = threadIdx.x / PIECES, piece = threadIdx.x % PIECES;
  const bf16 *own_x[ROWS / AT_ONCE], *own_weights[OUTPUTS / AT_ONCE];
#pragma unroll
  for (int i = 0; i < ROWS / AT_ONCE; ++i) {
    const int row = min(first_row + copied_row + i * AT_ONCE, rows - 1);
    own_x[i] = x + (row + row / length * (taps - 1) * dilation) * channels + piece * 8;
  }
#pragma unroll
  for (int i = 0; i < OUTPUTS / AT_ONCE; ++i) {
    const int place = copied_row + i * AT_ONCE;
    const int output = place / 32 * 32 + place % 8 / 2 * 8 + place % 32 / 8 * 2 + place % 2;
    own_weights[i] = weight + (first_output + output) * inner + piece * 8;
  }
  const unsigned base = __cvta_generic_to_shared(tiles), own_piece = base + 16 * piece_at(copied_row, piece);
  auto fetch_weights = [&](int stage, int chunk) {
#pragma unroll
    for (int i = 0; i < OUTPUTS / AT_ONCE; ++i)
      copy_piece(own_piece + stage * STAGE_BYTES + (ROWS + i * AT_ONCE) * ROW_BYTES, own_weights[i] + chunk * CHUNK);
  };
  const float taps_a_channel = 1.0f / channels;  // A division of integers would be far slower.
  auto fetch_rows = [&](int stage, int chunk) {
    const int at = chunk * CHUNK + int((chunk * CHUNK + 1) * taps_a_channel) * (dilation - 1) * channels;
#pragma unroll
    for (int i = 0; i < ROWS / AT_ONCE; ++i)
      copy_piece(own_piece + stage * STAGE_BYTES + i * AT_ONCE * ROW_BYTES, own_x[i] + at);
  };
  for (int stage = 0, chunk = 0; stage < min(STAGES - 1, chunks); ++stage, chunk = next_chunk(chunk, chunks))
    fetch_weights(stage, chunk);
  wait_for_previous();
  int ahead = 0;
  for (int stage = 0; stage < STAGES - 1; ++stage, ahead = next_chunk(ahead, chunks)) {
    if (stage < chunks) fetch_rows(stage, ahead);
    asm volatile("cp.async.commit_group;");
  }

  float totals[OUTPUTS / 2] = {}, total_squares[2] = {};
  int stage = 0, free_stage = STAGES - 1, unfetched = chunks - (STAGES - 1);
#pragma unroll 1
  for (int first = 0; first < WARPS; ++first) {
    float sums[OUTPUTS / 2] = {}, squares[2] = {};
#pragma unroll 1
    for (int chunk = first; chunk < chunks; chunk += WARPS) {
      asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
      __syncthreads();
      const unsigned tile = base + stage * STAGE_BYTES;
      const auto x_tile = descriptor(tile + warpgroup * 64 * ROW_BYTES), weight_tile = descriptor(tile + ROWS * ROW_BYTES);
      pin(sums);
      asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
      for (int i = 0; i < CHUNK / 16; ++i) wgmma(sums, x_tile + 2 * i, weight_tile + 2 * i);
      asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
      if (unfetched-- > 0) {
        fetch_weights(free_stage, ahead);
        fetch_rows(free_stage, ahead);
        ahead = next_chunk(ahead, chunks);
      }
      asm volatile("cp.async.commit_group;");
      if (eps > 0) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int at = piece_at(16 * warp + i / 2 * 8 + quad, i % 2 * 4 + within);
          squares[i / 2] += squares_of(tiles[stage * (STAGE_BYTES / 16) + at]);
        }
      }
      free_stage = stage;
      stage = stage == STAGES - 1 ? 0 : stage + 1;
      asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
      pin(sums);
    }
#pragma unroll
    for (int i = 0; i < OUTPUTS / 2; ++i) totals[i] += sums[i];
    if (eps > 0) {
      for (int half = 0; half < 2; ++half) total_squares[half] += quad_sum(squares[half]);
    }
  }

  const float scales[2] = {norm_scale(total_squares[0], channels, eps), norm_scale(total_squares[1], channels, eps)};
#pragma unroll
  for (int run = 0; run < OUTPUTS / 16; ++run) {
    const int half = run % 2, row = first_row + 16 * warp + 8 * half + quad;
    const int output = first_output + run / 2 * 32 + within * 8, place = row * outputs + output;
    if (row >= rows) continue;
    float biases[8] = {}, plain[8], y[8] = {};
    if (bias) widen_eight(biases, bias + output);
    if (residual) widen_eight(y, residual + place);
#pragma unroll
    for (int i = 0; i < 8; ++i) plain[i] = fmaf(totals[run / 2 * 16 + i / 2 * 4 + 2 * half + i % 2], scales[half], biases[i]);
    if (activation == SWIGLU) {
#pragma unroll
      for (int i = 0; i < 8; i += 2) y[i] = __fadd_rn(activated(plain[i], SWIGLU), y[i]) * plain[i + 1];
      *(uint2*)((bf16*)out + place / 2) = {pair_of(y[0], y[2]), pair_of(y[4], y[6])};
      continue;
    }
    if (activation != NONE) {
#pragma unroll
      for (int i = 0; i < 8; ++i) plain[i] = activated(plain[i], activation);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) y[i] = __fadd_rn(plain[i], y[i]);
    if (fp32) {
      *(float4*)((float*)out + place) = {y[0], y[1], y[2], y[3]};
      *(float4*)((float*)out + place + 4) = {y[4], y[5], y[6], y[7]};
    } else {
      *(uint4*)((bf16*)out + place) = {pair_of(y[0], y[1]), pair_of(y[2], y[3]), pair_of(y[4], y[5]), pair_of(y[6], y[7])};
    }
  }
}

#define CROWD(ROWS, OUTPUTS, STAGES)                                                                          \
  extern "C" __global__ void __launch_bounds__(2 * ROWS) crowd_##ROWS##_##OUTPUTS##_##STAGES(                 \
      const bf16* x, const bf16* weight, const bf16* bias, const bf16* residual, void* out, int rows,         \
      int length, int channels, int outputs, int taps, int dilation, int activation, int fp32, float eps) {   \
    crowd<ROWS, OUTPUTS, STAGES>(x, weight, bias, residual, out, rows, length, channels, outputs, taps,       \
                                 dilation, activation, fp32, eps);                                            \
  }
