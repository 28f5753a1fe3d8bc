// What the Hopper kernels share: barriers, the copy engine (TMA) and the tensor cores (wgmma).
//
// Both kernels run as clusters of two blocks, which take the two halves of 256 rows and share every tile of
// the other operand: each block fetches half of it, for both. In a block, one thread feeds a ring of tiles in
// shared memory, and two warpgroups of 64 rows each consume them.

using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;
using bf16 = unsigned short;

#define DEVICE static __device__ __forceinline__
#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < count; ++i)
#define KERNEL extern "C" __global__ __cluster_dims__(2, 1, 1) __launch_bounds__(384, 1) void

constexpr int BLOCK_ROWS = 256;        // of a cluster, and of a pack
constexpr u32 BOX_BYTES = 128 * 128;   // what one copy moves: 128 rows of 128 bytes, swizzled
constexpr u32 CONSUMER_WARPS = 2 * 8;  // in the cluster

struct alignas(64) TensorMap {
    u64 opaque[16];
};

DEVICE u32 shared_base() {
    extern __shared__ __align__(1024) char memory[];
    return (u32)__cvta_generic_to_shared(memory);
}

DEVICE void cluster_sync() {
    __syncwarp();
    asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

DEVICE void become_producer() { asm volatile("setmaxnreg.dec.sync.aligned.u32 40;"); }
DEVICE void become_consumer() { asm volatile("setmaxnreg.inc.sync.aligned.u32 232;"); }
DEVICE int warpgroup() { return __shfl_sync(~0u, threadIdx.x / 128, 0); }

// A launch's works. Each is one block of rows under one tile of columns, or under one head. The whole blocks
// come first. Then come the short ones, of which only the first 128 rows count: there each block of the
// cluster takes 64 rows, and its second warpgroup rests, so the work takes half the time. A cluster takes
// `bundle` of those in one turn, which fits a short text into the gaps that the images' last wave leaves.
struct Works {
    int blocks, short_blocks, columns, bundle;

    __device__ int whole() const { return blocks * columns; }
    __device__ int count() const { return (blocks + short_blocks) * columns; }
    __device__ int at(int turn) const { return turn < whole() ? turn : whole() + (turn - whole()) * bundle; }
    __device__ int first() const { return at(blockIdx.x / 2); }

    __device__ int after(int work) const {
        if (work < whole()) return at(work + gridDim.x / 2);
        return (work - whole() + 1) % bundle ? work + 1 : work + 1 + (gridDim.x / 2 - 1) * bundle;
    }
};

// Where this block's rows begin, within the cluster's.
DEVICE int block_row(bool is_short) { return blockIdx.x % 2 * (is_short ? 64 : 128); }

// The first of the two rows that a consumer holds, within the cluster's. The other is 8 further on.
DEVICE int own_row(bool is_short) {
    return block_row(is_short) + (threadIdx.x / 32 - 4) * 16 + threadIdx.x % 32 / 4;
}

// A ring of tiles, each with a barrier that says it is full and one that says both blocks have let it go.
// The copy engine brings COPIED of a tile's bytes, and THREADS threads may bring the rest.
template <int STAGES, u32 BYTES, int THREADS = 0, u32 COPIED = BYTES>
struct Ring {
    u32 tiles, barriers, stage = 0, phase = 0;

    __device__ Ring(u32 tiles, u32 barriers) : tiles(tiles), barriers(barriers) {
        if (threadIdx.x != 0) return;
        for (int i = 0; i < STAGES; ++i) {
            asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barriers + 16 * i), "n"(1 + THREADS));
            asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barriers + 16 * i + 8),
                         "n"(CONSUMER_WARPS));
        }
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }

    __device__ u32 tile() const { return tiles + stage * BYTES; }
    __device__ u32 full() const { return barriers + 16 * stage; }

    __device__ void advance() {
        if (++stage == STAGES) stage = 0, phase ^= 1;
    }

    __device__ void await_empty() const { await(full() + 8, phase ^ 1); }

    __device__ void expect_copies() const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(full()), "n"(COPIED)
                     : "memory");
    }

    __device__ void await_room() const { await_empty(), expect_copies(); }

    __device__ void await_tile() const { await(full(), phase); }

    // Let go of the tile before the current one.
    __device__ void release_previous() const {
        u32 empty = barriers + 16 * (stage ? stage - 1 : STAGES - 1) + 8;
        asm volatile(
            "{ .reg .pred tells; .reg .b32 remote; setp.lt.u32 tells, %1, 2;"
            "@tells mapa.shared::cluster.u32 remote, %0, %1;"
            "@tells mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(empty),
            "r"(threadIdx.x % 32)
            : "memory");
    }

    // What a resting warpgroup does with a tile.
    __device__ void let_pass() {
        await_tile();
        advance();
        release_previous();
    }

    DEVICE void await(u32 barrier, u32 parity) {
        asm volatile(
            "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }" ::
                "r"(barrier),
            "r"(parity)
            : "memory");
    }
};

DEVICE void copy_box(u32 to, u32 barrier, const TensorMap* map, int column, int row, int layer = 0) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%2, {%3, %4, %5}], [%1];" ::
            "r"(to),
        "r"(barrier), "l"(map), "r"(column), "r"(row), "r"(layer)
        : "memory");
}

DEVICE void copy_box_to_both(u32 to, u32 barrier, const TensorMap* map, int column, int row, int layer = 0) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%2, {%3, %4, %5}], [%1], %6;" ::"r"(to),
        "r"(barrier), "l"(map), "r"(column), "r"(row), "r"(layer), "h"((unsigned short)3)
        : "memory");
}

// A wgmma operand in shared memory: 128-byte swizzle, 1024 bytes to each group of 8 rows, a box to the next
// 64 columns. Adding n moves it on by 16 n bytes.
DEVICE u64 operand(u32 address) {
    return (address & 0x3FFFF) >> 4 | u64(BOX_BYTES >> 4) << 16 | u64(1024 >> 4) << 32 | u64(1) << 62;
}

DEVICE void mma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void mma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
DEVICE void mma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving a use of these registers across this point.
template <int COUNT>
DEVICE void pin(float (&values)[COUNT]) {
    EACH (i, COUNT) asm volatile("" : "+f"(values[i])::"memory");
}

template <int COUNT>
DEVICE void pin(int (&values)[COUNT]) {
    EACH (i, COUNT) asm volatile("" : "+r"(values[i])::"memory");
}

#define SUMS_8(as, d, i) \
    as(d[i]), as(d[i + 1]), as(d[i + 2]), as(d[i + 3]), as(d[i + 4]), as(d[i + 5]), as(d[i + 6]), as(d[i + 7])
#define SUMS_32(as, d, i) SUMS_8(as, d, i), SUMS_8(as, d, i + 8), SUMS_8(as, d, i + 16), SUMS_8(as, d, i + 24)
#define SUMS_64(as, d, i) SUMS_32(as, d, i), SUMS_32(as, d, i + 32)
#define SUMS_128(as, d) SUMS_64(as, d, 0), SUMS_64(as, d, 64)
#define TEN(t) "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9,"
#define NAMES_60 TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5)
#define NAMES_64 "{" NAMES_60 "%60,%61,%62,%63}"
#define NAMES_128 \
    "{" NAMES_60 TEN(6) TEN(7) TEN(8) TEN(9) TEN(10) TEN(11) "%120,%121,%122,%123,%124,%125,%126,%127}"

DEVICE u32 to_bf16(float low, float high) {
    u32 pair;
    asm volatile("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

DEVICE float power_of_two(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

// Eight neighbouring values, which one or two 16-byte accesses move.
struct Eight {
    float at[8];

    Eight() = default;

    __device__ explicit Eight(const float* from) {
        float4 low = __ldg((const float4*)from), high = __ldg((const float4*)from + 1);
        at[0] = low.x, at[1] = low.y, at[2] = low.z, at[3] = low.w;
        at[4] = high.x, at[5] = high.y, at[6] = high.z, at[7] = high.w;
    }

    __device__ explicit Eight(uint4 packed) {
        u32 pairs[4] = {packed.x, packed.y, packed.z, packed.w};
        EACH (i, 8) at[i] = __uint_as_float(i % 2 ? pairs[i / 2] & 0xFFFF0000 : pairs[i / 2] << 16);
    }

    __device__ uint4 packed() const {
        return {to_bf16(at[0], at[1]), to_bf16(at[2], at[3]), to_bf16(at[4], at[5]), to_bf16(at[6], at[7])};
    }

    __device__ void store(bf16* to) const { *(uint4*)to = packed(); }
};

// Four neighbouring threads hold one row between them.
DEVICE float row_sum(float x) {
    x += __shfl_xor_sync(~0u, x, 1);
    return x + __shfl_xor_sync(~0u, x, 2);
}

DEVICE float row_max(float x) {
    x = fmaxf(x, __shfl_xor_sync(~0u, x, 1));
    return fmaxf(x, __shfl_xor_sync(~0u, x, 2));
}
