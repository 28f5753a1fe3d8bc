// The inner loop that all the products share: 128 rows of activations under 256 of weights.

enum Format { FULL, FP8, INT8 };

// One thread's part of a 64x256 tile: 2 rows, and 8 groups of 8 columns. The weights' rows are stored in an
// order that makes those 8 neighbours (see `HopperKernels.arrange`), so every load and store here moves 16
// bytes.
struct Sums {
    float all[128];
    __device__ float& operator()(int half, int group, int i) {
        return all[16 * group + i / 2 * 4 + 2 * half + i % 2];
    }
};

template <Format FORMAT, class Sum>
DEVICE void multiply(Sum (&sums)[128], u64 rows, u64 weights, int keep) {
#define MULTIPLY(shape, as, scales)                                                      \
    asm volatile("{ .reg .pred keep; setp.ne.b32 keep, %130, 0;"                         \
                 "wgmma.mma_async.sync.aligned." shape " " NAMES_128 ", %128, %129, keep" scales "; }" \
                 : SUMS_128(as, sums)                                                    \
                 : "l"(rows), "l"(weights), "r"(keep))
    if constexpr (FORMAT == FULL) MULTIPLY("m64n256k16.f32.bf16.bf16", "+f", ", 1, 1, 0, 0");
    if constexpr (FORMAT == FP8) MULTIPLY("m64n256k32.f32.e4m3.e4m3", "+f", ", 1, 1");
    if constexpr (FORMAT == INT8) MULTIPLY("m64n256k32.s32.s8.s8", "+r", "");
}

// Multiply a ring's tiles, into fresh sums or on top of those that are there.
template <Format FORMAT, class Tiles, class Sum>
DEVICE void consume(Tiles& ring, int group, Sum (&sums)[128], int bytes, bool keep) {
    int byte = 0;
    _Pragma("unroll 1") do {
        u64 left = operand(ring.tile() + (group - 1) * BOX_BYTES / 2),
            right = operand(ring.tile() + BOX_BYTES);
        ring.await_tile();
        mma_begin();
        EACH (i, 4) multiply<FORMAT>(sums, left + 2 * i, right + 2 * i, keep || byte + i);
        mma_commit();
        mma_wait<1>();
        if (byte) ring.release_previous();
        ring.advance();
    }
    while ((byte += 128) < bytes);
    mma_wait<0>();
    pin(sums);
    ring.release_previous();
}

DEVICE float swiglu_of(float gate, float up) { return __fdividef(gate * up, 1 + power_of_two(-1.44269504f * gate)); }
