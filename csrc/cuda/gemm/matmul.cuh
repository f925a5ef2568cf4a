// The ways to multiply matrices. matmul.cu chooses among them.
#pragma once

#include "cuda/runtime/runtime.cuh"

namespace fl {

fl_status cublas_matmul(const fl_call *, const fl_matmul_problem *);

namespace sm90 {

constexpr int TILE_ROWS = 128, TILE_COLS = 256;
constexpr int64_t EPILOGUE_SCRATCH_BYTES = MATMUL_SCRATCH_BYTES - sizeof(int); // the rest counts jobs

// What the forward pass of matmul_loss keeps of a row in the GEMM's scratch.
constexpr int64_t loss_scratch_bytes(int64_t cols) { return 16 * ((cols + TILE_COLS - 1) / TILE_COLS) + 4; }

fl_status matmul(const fl_call *, const fl_matmul_problem &);
fl_status activated_matmul(const fl_call *, const fl_activated_matmul_problem &);
fl_status matmul_rope(const fl_call *, const fl_matmul_rope_problem &);
fl_status matmul_loss(const fl_call *, const fl_matmul_loss_problem &);

// Its terms are transposed alike, on one side at most. Each SM makes a tile in each round.
fl_status small_matmul(const fl_call *, const fl_matmul_problem &);
int64_t small_matmul_rounds(const fl_call *, const fl_matmul_problem &);

} // namespace sm90
} // namespace fl
