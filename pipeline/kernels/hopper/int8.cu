// Rotates rows and rounds them to int8, in one pass over memory. A block takes one row, and each of its warps
// takes four groups of 256 channels.
//
// The rotation is the Kronecker product of four 4x4 matrices, one for each digit of a channel's index in base
// 4. So it is H X H, where X is the group as a 16x16 matrix and H is the product of two of them. The tensor
// cores do both halves, and no value has to change threads.

constexpr int WARP_GROUPS = 4;

struct Rows {
    const bf16* x;
    const float* scale;  // for each block of rows
    const float* shift;  // likewise, or null
    signed char* out;
    float* row_scales;
    int width, stride;
    float eps;
};

// The first of a thread's eight channels in a group. Of the four digits, the first and third number X's
// columns, and the second and fourth its rows.
DEVICE int own_channel() {
    int quad = threadIdx.x % 32 / 4;
    return quad / 2 * 64 + threadIdx.x % 4 * 16 + quad % 2 * 8;
}

// The tensor cores give a thread the rows `quad` and `quad + 8`, and the columns 2t, 2t + 1, 2t + 8 and
// 2t + 9, where t is its place in the quad. These give the two digits that such a row or column stands for.
DEVICE int row_digits(int row) { return row % 8 / 2 * 4 + row % 2 * 2 + row / 8; }
DEVICE int column_digits(int column) { return column % 8 / 2 * 4 + column / 8 * 2 + column % 2; }

// H as the left operand of a product, with its rows and columns both in one of those orders.
template <int (*DIGITS)(int)>
DEVICE uint4 rotation_factor() {
    u32 pairs[4];
    EACH (i, 4) {
        float pair[2];
        EACH (j, 2) {
            int differing =
                DIGITS(threadIdx.x % 32 / 4 + i % 2 * 8) ^ DIGITS(threadIdx.x % 4 * 2 + i / 2 * 8 + j);
            pair[j] = (differing % 4 == 3) != (differing / 4 == 3) ? -0.25f : 0.25f;
        }
        pairs[i] = to_bf16(pair[0], pair[1]);
    }
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

// H times the transpose of X. A thread's first four values are in its first row, before and after.
DEVICE Eight rotate(uint4 h, uint4 x) {
    Eight y;
    EACH (half, 2)
        asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9},"
            "{%10,%10,%10,%10};"
            : "=f"(y.at[2 * half]), "=f"(y.at[2 * half + 1]), "=f"(y.at[2 * half + 4]),
              "=f"(y.at[2 * half + 5])
            : "r"(h.x), "r"(h.y), "r"(h.z), "r"(h.w), "r"(half ? x.z : x.x), "r"(half ? x.w : x.y), "f"(0.f));
    return y;
}

// The larger of two values, or NaN if either is. An integer cannot hold a NaN, so the row's scale must.
DEVICE float larger(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

DEVICE float added(float a, float b) { return a + b; }

// Combine each of some values across the block's threads. A kernel may do so once with each way of combining.
template <float (*COMBINE)(float, float), int COUNT>
DEVICE void across_row(float (&values)[COUNT]) {
    __shared__ float partial[COUNT][32];
    EACH (j, COUNT) {
        EACH (i, 5) values[j] = COMBINE(values[j], __shfl_xor_sync(~0u, values[j], 1 << i));
        if (threadIdx.x % 32 == 0) partial[j][threadIdx.x / 32] = values[j];
    }
    __syncthreads();
    EACH (j, COUNT) {
        values[j] = partial[j][0];
        for (int warp = 1; warp < blockDim.x / 32; ++warp) values[j] = COMBINE(values[j], partial[j][warp]);
    }
}

DEVICE int channel_of(int group) { return (threadIdx.x / 32 * WARP_GROUPS + group) * 256 + own_channel(); }

// A layer norm if it is CENTRED, and otherwise an RMS norm.
template <bool CENTRED>
DEVICE void modulate(const Rows& r, uint4 (&packed)[WARP_GROUPS]) {
    float sums[2] = {};  // of the values, and of their squares
    EACH (group, WARP_GROUPS) {
        Eight x(packed[group]);
        EACH (i, 8) sums[0] += x.at[i], sums[1] += x.at[i] * x.at[i];
    }
    across_row<added>(sums);
    float mean = CENTRED ? __fdividef(sums[0], r.width) : 0;
    float norm = rsqrtf(fmaxf(__fdividef(sums[1], r.width) - mean * mean, 0) + r.eps);
    EACH (group, WARP_GROUPS) {
        if (channel_of(group) >= r.width) continue;
        int at = blockIdx.x / BLOCK_ROWS * r.stride + channel_of(group);
        Eight x(packed[group]), scale(r.scale + at), shift = {};
        if (r.shift) shift = Eight(r.shift + at);
        EACH (i, 8) x.at[i] = (x.at[i] * norm - mean * norm) * scale.at[i] + shift.at[i];
        packed[group] = x.packed();
    }
}

// Adding 1.5 times 2 to the 23 leaves the nearest integer in a float's lowest bits.
DEVICE u32 four_bytes(const float* x, float factor) {
    u32 words[4];
    EACH (i, 4) words[i] = __float_as_uint(x[i] * factor + 12582912.f);
    return __byte_perm(__byte_perm(words[0], words[1], 0x40), __byte_perm(words[2], words[3], 0x40), 0x5410);
}

template <bool MODULATED, bool CENTRED = false>
DEVICE void to_int8(const Rows& r) {
    i64 start = i64(blockIdx.x) * r.width;
    uint4 packed[WARP_GROUPS] = {};
    EACH (group, WARP_GROUPS)
        if (channel_of(group) < r.width) packed[group] = __ldcg((uint4*)(r.x + start + channel_of(group)));
    uint4 across = rotation_factor<column_digits>(), down = rotation_factor<row_digits>();
    if constexpr (MODULATED) modulate<CENTRED>(r, packed);

    Eight rotated[WARP_GROUPS];
    float peak[1] = {1e-12f};
    EACH (group, WARP_GROUPS) {
        rotated[group] = rotate(down, rotate(across, packed[group]).packed());
        EACH (i, 8) peak[0] = larger(peak[0], fabsf(rotated[group].at[i]));
    }
    across_row<larger>(peak);
    if (threadIdx.x == 0) r.row_scales[blockIdx.x] = peak[0] * (1.f / 127);
    float factor = __fdividef(127, peak[0]);
    EACH (group, WARP_GROUPS)
        if (channel_of(group) < r.width)
            *(uint2*)(r.out + start + channel_of(group)) = {four_bytes(rotated[group].at, factor),
                                                            four_bytes(rotated[group].at + 4, factor)};
}

extern "C" __global__ __launch_bounds__(1024) void round_rows(const Rows r) { to_int8<false>(r); }
extern "C" __global__ __launch_bounds__(1024) void modulate_rows(const Rows r) { to_int8<true, true>(r); }
extern "C" __global__ __launch_bounds__(1024) void norm_rows(const Rows r) { to_int8<true>(r); }
