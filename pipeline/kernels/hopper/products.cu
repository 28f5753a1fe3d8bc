// The transformer's products. A row's sum runs over the inner dimension in one fixed order, so its bits never
// depend on the other rows.

// Blocks of rows that sweep the weights together, and stay in L2. Bands of 4 and of 16 are slower.
constexpr int BAND = 8;
using ProductRing = Ring<4, 3 * BOX_BYTES>;  // 128 rows of activations, and 256 of weights

// A part's weights, and its adapter's second product: `narrow`, which has only the part's rows, times `up`.
struct Maps {
    const TensorMap *weights, *narrow, *up;
};

template <class Epilogue>
DEVICE int column_of(const Product& p, Place place, int group) {
    return Epilogue::weight_row(p, place.tile, group / 4) + group % 4 * 32 + place.column;
}

template <class Epilogue>
DEVICE void undo_scales(const Product& p, Place place, Sums& sums) {
    float rows[2] = {__ldg(p.row_scales + place.row), __ldg(p.row_scales + place.row + 8)};
    EACH (group, 8) {
        Eight columns(p.parts[place.part].column_scales + column_of<Epilogue>(p, place, group));
        EACH (half, 2)
            EACH (i, 8) sums(half, group, i) *= rows[half] * columns.at[i];
    }
}

template <class Epilogue>
DEVICE void add_bias(const Product& p, Place place, Sums& sums) {
    const bf16* from = p.parts[place.part].bias;
    if (!from) return;
    EACH (group, 8) {
        Eight bias(__ldg((const uint4*)(from + column_of<Epilogue>(p, place, group))));
        EACH (half, 2)
            EACH (i, 8) sums(half, group, i) += bias.at[i];
    }
}

DEVICE Place locate(const Product& p, int work) {
    Works works = p.works;
    bool is_short = work >= works.whole();
    int first = works.blocks, height = works.short_blocks, within = work - works.whole();
    if (!is_short) {
        first = work / (BAND * works.columns) * BAND;
        height = min(BAND, works.blocks - first);
        within = work % (BAND * works.columns);
    }
    int block = p.parts[0].first_block + first + within % height;
    return {i64(block) * BLOCK_ROWS + own_row(is_short), block, within / height, int(threadIdx.x % 4 * 8),
            block >= p.parts[1].first_block, is_short};
}

// Fetch the tiles of one product, 128 bytes of each row at a time.
template <Format FORMAT>
DEVICE void feed(ProductRing& ring, const TensorMap* rows, int row, const TensorMap* weights, int weight_row,
                 int bytes) {
    for (int byte = 0; byte < bytes; byte += 128, ring.advance()) {
        int column = FORMAT == FULL ? byte / 2 : byte;
        ring.await_room();
        copy_box(ring.tile(), ring.full(), rows, column, row);
        copy_box_to_both(ring.tile() + (1 + blockIdx.x % 2) * BOX_BYTES, ring.full(), weights, column,
                         weight_row);
    }
}

// An adapter is a second, short product into the same sums.
template <class Epilogue, Format FORMAT>
DEVICE void product(const TensorMap* rows, Maps first, Maps second, const Product& p) {
    ProductRing ring(shared_base(), shared_base() + 12 * BOX_BYTES);
    int group = warpgroup();
    cluster_sync();
    if (group == 0) {
        become_producer();
        for (int work = p.works.first(); threadIdx.x == 0 && work < p.works.count();
             work = p.works.after(work)) {
            Place place = locate(p, work);
            Maps maps = place.part ? second : first;
            const Part& part = p.parts[place.part];
            int row = place.block * BLOCK_ROWS + block_row(place.is_short),
                weight_row = Epilogue::weight_row(p, place.tile, blockIdx.x % 2);
            feed<FORMAT>(ring, rows, row, maps.weights, weight_row, p.inner_bytes);
            feed<FULL>(ring, maps.narrow, row - part.first_block * BLOCK_ROWS, maps.up, weight_row,
                       2 * part.rank);
        }
        cluster_sync();  // neither block may leave while the other can still signal it
    } else {
        become_consumer();
        int work = p.works.first();
        for (; work < (group == 1 ? p.works.count() : p.works.whole()); work = p.works.after(work)) {
            Place place = locate(p, work);
            Epilogue epilogue(p, place);
            Sums sums;
            if constexpr (FORMAT == INT8) {
                int integers[128] = {};  // Left unset, they would hold their registers through the epilogue.
                consume<INT8>(ring, group, integers, p.inner_bytes, false);
                EACH (i, 128) sums.all[i] = integers[i];
            } else {
                consume<FORMAT>(ring, group, sums.all, p.inner_bytes, false);
            }
            if constexpr (FORMAT != FULL) undo_scales<Epilogue>(p, place, sums);
            if (int rank = p.parts[place.part].rank)
                pin(sums.all), consume<FULL>(ring, group, sums.all, 2 * rank, true);
            add_bias<Epilogue>(p, place, sums);
            epilogue.finish(p, place, sums);
        }
        for (; work < p.works.count(); work = p.works.after(work)) {
            int bytes = p.inner_bytes + 2 * p.parts[locate(p, work).part].rank;
            for (int byte = 0; byte < bytes; byte += 128) ring.let_pass();
        }
        cluster_sync();
    }
}

// The file is compiled once for each number format that a model uses, which CHOSEN_FORMAT names.
#define MAP const __grid_constant__ TensorMap
#define PRODUCT(name, Epilogue)                                                                \
    KERNEL name(MAP rows, MAP weights, MAP narrow, MAP up, MAP weights2, MAP narrow2, MAP up2, \
                const __grid_constant__ Product p) {                                           \
        product<Epilogue, CHOSEN_FORMAT>(&rows, {&weights, &narrow, &up},                      \
                                         {&weights2, &narrow2, &up2}, p);                      \
    }

PRODUCT(accumulate, Accumulate)
PRODUCT(swiglu, Swiglu)
PRODUCT(gelu, Gelu)
PRODUCT(qkv, Qkv<false>)
PRODUCT(qkv_late_gains, Qkv<true>)
