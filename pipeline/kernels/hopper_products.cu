// The transformer's products, each with the work that follows it done on the sums while they are in
// registers. A row's sum runs over the inner dimension in one fixed order, so its bits never depend on the
// other rows.

constexpr int BAND =
    8;  // blocks of rows that sweep the weights together, and stay in L2; 4 and 16 are slower
using ProductRing = Ring<4, 3 * BOX_BYTES>;  // 128 rows of activations, and 256 of weights

struct Product {
    bf16* out;
    const float* row_scales;     // in fp8
    const float* column_scales;  // in fp8
    const float* factors;        // the gates, or the queries' and keys' gains
    const float* rotation;
    int first_block, blocks, columns, inner_bytes;
    int rank;  // of the adapter, or 0
    int factor_stride;
    float eps;
};

// One thread's part of a 64x256 tile: 2 rows, and 8 groups of 8 columns. The weights' rows are stored in an
// order that makes those 8 neighbours (see `HopperKernels.matrix`), so every load and store here moves 16
// bytes.
struct Sums {
    float all[128];
    __device__ float& operator()(int half, int group, int i) {
        return all[16 * group + i / 2 * 4 + 2 * half + i % 2];
    }
};

struct Place {
    i64 row;
    int block, tile, column;  // `column` is within the tile's first group
};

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

    __device__ void store(bf16* to) const {
        *(uint4*)to = {to_bf16(at[0], at[1]), to_bf16(at[2], at[3]), to_bf16(at[4], at[5]),
                       to_bf16(at[6], at[7])};
    }
};

// Each epilogue fetches what it can when it is made, before the sums begin, so that nothing waits for memory
// after.

// out += gate * sums
struct Accumulate {
    bf16* at;
    uint4 before[2][8];

    DEVICE int weight_row(const Product&, int tile, int half) { return 256 * tile + 128 * half; }

    __device__ Accumulate(const Product& p, Place place)
        : at(p.out + place.row * p.columns + 256 * place.tile + place.column) {
        EACH (half, 2)
            EACH (group, 8) before[half][group] = __ldcg((uint4*)(at + 8 * half * p.columns + 32 * group));
    }

    __device__ void finish(const Product& p, Place place, Sums& sums) {
        EACH (group, 8) {
            Eight gate(p.factors + place.block * p.factor_stride + 256 * place.tile + 32 * group +
                       place.column);
            EACH (half, 2) {
                Eight total(before[half][group]);
                EACH (i, 8) total.at[i] += gate.at[i] * sums(half, group, i);
                total.store(at + 8 * half * p.columns + 32 * group);
            }
        }
    }
};

// out = silu(gate) * up. A tile is 128 of the gate's columns and the same 128 of the other's.
struct Swiglu {
    DEVICE int weight_row(const Product& p, int tile, int half) { return 128 * tile + p.columns / 2 * half; }

    __device__ Swiglu(const Product&, Place) {}

    __device__ void finish(const Product& p, Place place, Sums& sums) {
        EACH (half, 2)
            EACH (group, 4) {
                Eight hidden;
                EACH (i, 8) {
                    float gate = sums(half, group, i);
                    hidden.at[i] =
                        __fdividef(gate * sums(half, group + 4, i), 1 + power_of_two(-1.44269504f * gate));
                }
                hidden.store(p.out + (place.row + 8 * half) * (p.columns / 2) + 128 * place.tile +
                             32 * group + place.column);
            }
    }
};

// Queries and keys are RMS-normed and rotated; values pass through. A tile is two heads.
struct Qkv {
    int side;  // 0 for queries, 1 for keys, 2 for values
    Eight turns[2][4];

    DEVICE int weight_row(const Product&, int tile, int half) { return 256 * tile + 128 * half; }

    __device__ Qkv(const Product& p, Place place) : side(256 * place.tile / (p.columns / 3)) {
        EACH (half, 2)
            EACH (group, 4)
                turns[half][group] =
                    Eight(p.rotation + (place.row + 8 * half) * 128 + 32 * group + place.column);
    }

    __device__ void finish(const Product& p, Place place, Sums& sums) {
        if (side < 2) norm_and_rotate(p, place, sums);
        EACH (half, 2)
            EACH (group, 8) {
                Eight values;
                EACH (i, 8) values.at[i] = sums(half, group, i);
                values.store(p.out + (place.row + 8 * half) * p.columns + 256 * place.tile + 32 * group +
                             place.column);
            }
    }

    __device__ void norm_and_rotate(const Product& p, Place place, Sums& sums) {
        float norms[2][2];
        EACH (half, 2)
            EACH (head, 2) {
                float squares = 0;
                EACH (i, 32)
                    squares += sums(half, 4 * head + i / 8, i % 8) * sums(half, 4 * head + i / 8, i % 8);
                norms[half][head] = rsqrtf(row_sum(squares) / 128 + p.eps);
            }
        EACH (group, 4) {
            Eight gain(p.factors + 128 * side + 32 * group + place.column);
            EACH (half, 2)
                EACH (head, 2) _Pragma("unroll") for (int i = 0; i < 8; i += 2) {
                        float &real = sums(half, 4 * head + group, i),
                              &imaginary = sums(half, 4 * head + group, i + 1);
                        float x = real * norms[half][head] * gain.at[i],
                              y = imaginary * norms[half][head] * gain.at[i + 1];
                        float cos = turns[half][group].at[i], sin = turns[half][group].at[i + 1];
                        real = x * cos - y * sin, imaginary = x * sin + y * cos;
                    }
        }
    }
};

template <bool FP8>
DEVICE void multiply(float (&sums)[128], u64 rows, u64 weights, int keep) {
    if constexpr (FP8)
        asm volatile(
            "{ .reg .pred keep; setp.ne.b32 keep, %130, 0;"
            "wgmma.mma_async.sync.aligned.m64n256k32.f32.e4m3.e4m3 " NAMES_128 ", %128, %129, keep, 1, 1; }"
            : SUMS_64(sums, 0), SUMS_64(sums, 64)
            : "l"(rows), "l"(weights), "r"(keep));
    else
        asm volatile(
            "{ .reg .pred keep; setp.ne.b32 keep, %130, 0;"
            "wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16 " NAMES_128
            ", %128, %129, keep, 1, 1, 0, 0; }"
            : SUMS_64(sums, 0), SUMS_64(sums, 64)
            : "l"(rows), "l"(weights), "r"(keep));
}

template <class Epilogue>
DEVICE void undo_scales(const Product& p, Place place, Sums& sums) {
    float rows[2] = {__ldg(p.row_scales + place.row), __ldg(p.row_scales + place.row + 8)};
    EACH (group, 8) {
        Eight columns(p.column_scales + Epilogue::weight_row(p, place.tile, group / 4) + group % 4 * 32 +
                      place.column);
        EACH (half, 2)
            EACH (i, 8) sums(half, group, i) *= rows[half] * columns.at[i];
    }
}

DEVICE Place locate(const Product& p, int work) {
    int in_band = BAND * (p.columns / 256), first = work / in_band * BAND,
        height = min(BAND, p.blocks - first);
    int block = p.first_block + first + work % in_band % height;
    return {i64(block) * BLOCK_ROWS + own_row(), block, work % in_band / height, int(threadIdx.x % 4 * 8)};
}

// Fetch the tiles of one product, 128 bytes of each row at a time.
template <bool FP8>
DEVICE void feed(ProductRing& ring, const TensorMap* rows, int row, const TensorMap* weights, int weight_row,
                 int bytes) {
    for (int byte = 0; byte < bytes; byte += 128, ring.advance()) {
        int column = FP8 ? byte : byte / 2;
        ring.await_room();
        copy_box(ring.tile(), ring.full(), rows, column, row);
        copy_box_to_both(ring.tile() + (1 + blockIdx.x % 2) * BOX_BYTES, ring.full(), weights, column,
                         weight_row);
    }
}

// Multiply them, into fresh sums or on top of those that are there.
template <bool FP8>
DEVICE void consume(ProductRing& ring, int group, Sums& sums, int bytes, bool keep) {
    int byte = 0;
    _Pragma("unroll 1") do {
        u64 left = operand(ring.tile() + (group - 1) * BOX_BYTES / 2),
            right = operand(ring.tile() + BOX_BYTES);
        ring.await_tile();
        mma_begin();
        EACH (i, 4) multiply<FP8>(sums.all, left + 2 * i, right + 2 * i, keep || byte + i);
        mma_commit();
        mma_wait<1>();
        if (byte) ring.release_previous();
        ring.advance();
    }
    while ((byte += 128) < bytes);
    mma_wait<0>();
    pin(sums.all);
    ring.release_previous();
}

// An adapter is a second, short product into the same sums: `narrow`, which has only the launch's rows, times
// `up`.
template <class Epilogue, bool FP8>
DEVICE void product(const TensorMap* rows, const TensorMap* weights, const TensorMap* narrow,
                    const TensorMap* up, const Product& p) {
    ProductRing ring(shared_base(), shared_base() + 12 * BOX_BYTES);
    int half = blockIdx.x % 2, works = p.blocks * (p.columns / 256), group = warpgroup();
    cluster_sync();
    if (group == 0) {
        become_producer();
        for (int work = blockIdx.x / 2; threadIdx.x == 0 && work < works; work += gridDim.x / 2) {
            Place place = locate(p, work);
            int row = place.block * BLOCK_ROWS + 128 * half,
                weight_row = Epilogue::weight_row(p, place.tile, half);
            feed<FP8>(ring, rows, row, weights, weight_row, p.inner_bytes);
            feed<false>(ring, narrow, row - p.first_block * BLOCK_ROWS, up, weight_row, 2 * p.rank);
        }
        cluster_sync();  // neither block may leave while the other can still signal it
    } else {
        become_consumer();
        for (int work = blockIdx.x / 2; work < works; work += gridDim.x / 2) {
            Place place = locate(p, work);
            Epilogue epilogue(p, place);
            Sums sums;
            consume<FP8>(ring, group, sums, p.inner_bytes, false);
            if constexpr (FP8) undo_scales<Epilogue>(p, place, sums);
            if (p.rank) pin(sums.all), consume<false>(ring, group, sums, 2 * p.rank, true);
            epilogue.finish(p, place, sums);
        }
        cluster_sync();
    }
}

#define MAP const __grid_constant__ TensorMap
#define PRODUCT(name, Epilogue, fp8)                                          \
    KERNEL name(MAP rows, MAP weights, MAP narrow, MAP up, const Product p) { \
        product<Epilogue, fp8>(&rows, &weights, &narrow, &up, p);             \
    }

PRODUCT(accumulate_bf16, Accumulate, false)
PRODUCT(accumulate_fp8, Accumulate, true)
PRODUCT(swiglu_bf16, Swiglu, false)
PRODUCT(swiglu_fp8, Swiglu, true)
PRODUCT(qkv_bf16, Qkv, false)
PRODUCT(qkv_fp8, Qkv, true)
