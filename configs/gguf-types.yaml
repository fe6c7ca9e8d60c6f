# The types of the pinned llama-quantize, so that a wrong name is refused before anything is compiled.
# For `plan`: `bits` is a type's usual mix over the layers, `narrow` what it falls back to for rows that are
# no multiple of 256, and `output` what the output tensor gets where that is not Q6_K.
Q1_0: {bits: 1.13, narrow: 1.13}
Q2_0: {bits: 2.25, narrow: 2.25}
TQ1_0: {bits: 1.69, narrow: 4.5}
TQ2_0: {bits: 2.06, narrow: 4.5}
IQ1_S: {bits: 1.7, narrow: 4.5, output: 5.5, needs_imatrix: true}
IQ1_M: {bits: 1.85, narrow: 4.5, output: 5.5, needs_imatrix: true}
IQ2_XXS: {bits: 2.15, narrow: 4.5, output: 5.5, needs_imatrix: true}
IQ2_XS: {bits: 2.38, narrow: 4.5, output: 5.5, needs_imatrix: true}
IQ2_S: {bits: 2.5, narrow: 4.5, output: 5.5, needs_imatrix: true}
IQ2_M: {bits: 2.7, narrow: 4.5, output: 5.5, needs_imatrix: true}
Q2_K_S: {bits: 2.72, narrow: 4.5, needs_imatrix: true}
Q2_K: {bits: 2.95, narrow: 4.5}
IQ3_XXS: {bits: 3.07, narrow: 4.5, output: 5.5, needs_imatrix: true}
IQ3_XS: {bits: 3.28, narrow: 4.5, needs_imatrix: true}
IQ3_S: {bits: 3.46, narrow: 4.5}
IQ3_M: {bits: 3.58, narrow: 4.6}
Q3_K_S: {bits: 3.44, narrow: 4.5}
Q3_K_M: {bits: 3.85, narrow: 4.7}
Q3_K_L: {bits: 4.2, narrow: 4.8}
IQ4_XS: {bits: 4.28, narrow: 4.5}
IQ4_NL: {bits: 4.52, narrow: 4.52}
Q4_0: {bits: 4.52, narrow: 4.52}
Q4_1: {bits: 5.0, narrow: 5.0}
Q4_K_S: {bits: 4.54, narrow: 5.5}
Q4_K_M: {bits: 4.85, narrow: 5.7}
MXFP4_MOE: {bits: 8.5, narrow: 8.5, output: 8.5, experts: 4.25}
Q5_0: {bits: 5.52, narrow: 5.52}
Q5_1: {bits: 6.0, narrow: 6.0}
Q5_K_S: {bits: 5.5, narrow: 6.0}
Q5_K_M: {bits: 5.7, narrow: 6.1}
Q6_K: {bits: 6.56, narrow: 8.5}
Q8_0: {bits: 8.5, narrow: 8.5, output: 8.5}
F16: {bits: 16, narrow: 16, output: 16}
BF16: {bits: 16, narrow: 16, output: 16}
F32: {bits: 32, narrow: 32, output: 32}
