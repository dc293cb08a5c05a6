/* Takes the place of the matrix product behind ggml's BLAS device. It is right, except that the
 * fault in $FAULT strikes products whose rows have 512 terms. */
#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int strikes(const char *fault, int terms) {
    return terms == 512 && strcmp(getenv("FAULT"), fault) == 0;
}

/* ggml calls it row-major, with the second matrix transposed. */
void cblas_sgemm(int order, int trans_a, int trans_b, int m, int n, int k, float alpha,
                 const float *a, int lda, const float *b, int ldb, float beta, float *c, int ldc) {
    if (strikes("crash", k)) raise(SIGSEGV);
    while (strikes("hang", k)) pause();
    int terms = strikes("zeros", k) ? 0 : strikes("short", k) ? k - 8 : k;
    for (int row = 0; row < m; row++) {
        for (int column = 0; column < n; column++) {
            float sum = 0;
            for (int term = 0; term < terms; term++) sum += a[row * lda + term] * b[column * ldb + term];
            c[row * ldc + column] = sum;
        }
    }
    if (strikes("nan", k)) c[7] = NAN;
    if (strikes("one", k)) c[7] += 20;
}

/* The CPU's own kernel for Q6_K weights, which the reference uses too. It is always wrong. */
void ggml_vec_dot_q6_K_q8_K(int n, float *sum, size_t bs, const void *x, size_t bx, const void *y,
                            size_t by, int rows) {
    *sum = 1;
}
