// What follows each of the transformer's products, done on the sums while they are in registers.

// One run of blocks, with what belongs to its stream and its adapter.
struct Part {
    const float* column_scales;  // in eight bits
    const bf16* bias;            // or null
    const float* gains;          // of the queries and the keys
    int first_block;
    int rank;  // of the adapter, or 0
};

struct Product {
    Part parts[2];  // A launch of one run has it twice.
    bf16* out;
    const float* row_scales;  // in eight bits
    const float* gates;
    const float* rotation;
    Works works;
    int columns, inner_bytes, gate_stride, key_width;
    float eps;
};

struct Place {
    i64 row;
    int block, tile, column;  // `column` is within the tile's first group
    int part;
    bool is_short;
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
            Eight gate(p.gates + place.block * p.gate_stride + 256 * place.tile + 32 * group +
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
                EACH (i, 8) hidden.at[i] = swiglu_of(sums(half, group, i), sums(half, group + 4, i));
                hidden.store(p.out + (place.row + 8 * half) * (p.columns / 2) + 128 * place.tile +
                             32 * group + place.column);
            }
    }
};

// out = gelu(sums), in its tanh form.
struct Gelu {
    DEVICE int weight_row(const Product&, int tile, int half) { return 256 * tile + 128 * half; }

    __device__ Gelu(const Product&, Place) {}

    __device__ void finish(const Product& p, Place place, Sums& sums) {
        EACH (half, 2)
            EACH (group, 8) {
                Eight hidden;
                EACH (i, 8) {
                    float x = sums(half, group, i), bent = x * (0.79788456f + 0.035677408f * x * x);
                    asm("tanh.approx.f32 %0, %0;" : "+f"(bent));
                    hidden.at[i] = 0.5f * x * bent + 0.5f * x;
                }
                hidden.store(p.out + (place.row + 8 * half) * p.columns + 256 * place.tile + 32 * group +
                             place.column);
            }
    }
};

// Queries and keys are RMS-normed and rotated; values pass through. A tile is two heads.
template <bool LATE_GAINS>
struct Qkv {
    int side;  // 0 for queries, 1 for keys, 2 for values
    Eight angles[2][4];

    DEVICE int weight_row(const Product&, int tile, int half) { return 256 * tile + 128 * half; }

    __device__ Qkv(const Product& p, Place place)
        : side(max(0, 3 - (p.columns - 256 * place.tile + p.key_width - 1) / p.key_width)) {
        EACH (half, 2)
            EACH (group, 4)
                angles[half][group] =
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
            Eight gain(p.parts[place.part].gains + 128 * side + 32 * group + place.column);
            EACH (half, 2)
                EACH (head, 2) _Pragma("unroll") for (int i = 0; i < 8; i += 2) {
                        float &real = sums(half, 4 * head + group, i),
                              &imaginary = sums(half, 4 * head + group, i + 1);
                        float x = real * norms[half][head], y = imaginary * norms[half][head];
                        if constexpr (!LATE_GAINS) x *= gain.at[i], y *= gain.at[i + 1];
                        float cos = angles[half][group].at[i], sin = angles[half][group].at[i + 1];
                        real = x * cos - y * sin, imaginary = x * sin + y * cos;
                        if constexpr (LATE_GAINS) real *= gain.at[i], imaginary *= gain.at[i + 1];
                    }
        }
    }
};
