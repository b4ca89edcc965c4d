// The native library's functions and their arguments, for both languages.
//
// Python reads this file with cffi, so it is plain C, and its only directives are #defines of integers.
// C++ includes it through arguments.h.

// The columns of a packed matrix that lie side by side in memory.
#define PANEL 16

// The rows and the columns of a block of a BlockMatrix, and the columns that are unpacked together: see blocks.py.
#define BAND 32
#define BLOCK 32
#define CHUNK 256

// The runs of memory that a matrix of pairs lies in, and the greatest length of a chunk of its integers: see pairs.py.
#define PAIR_STREAMS 4
#define LONGEST_CHUNK 46000

// A delta rule's matrix is padded to a multiple of this many columns, which is a whole number of strips in any build.
#define WIDEST_STRIP 64

// These, and the four structs below, are the same for every back end: see pool.py, step.py and interface.py.
#define LINE 64
#define PAGE_TOKENS 16
#define TILE_TOKENS 16
#define MAX_SLICES 3
#define NO_TOKEN -1

// In place of a module's index, for a weight that no adapter changes.
#define NO_MODULE -1

// In place of an expert's index, for a matrix that is in no stack.
#define NO_EXPERT -1

// What one adapter does to one module of the model. An address counts lines, and 0 means absent.
typedef struct {
  int32_t rank;
  float scale;
  int32_t a;
  int32_t b;
  int32_t dense;
  int32_t gain;
  int32_t shift;
  int32_t experts;  // for a stack, the address of its experts' entries
} Entry;

// Consecutive tokens that share an adapter.
typedef struct {
  int32_t first;
  int32_t tokens;
  int32_t slot;
} TokenTile;

// Consecutive tokens of one row that attend together.
typedef struct {
  int32_t first;
  int32_t tokens;
  int32_t row;
  int32_t position;  // of the first token
  int32_t length;    // of the row
} QueryBlock;

// All of one row's tokens in a step.
typedef struct {
  int32_t first;
  int32_t tokens;
  int32_t row;
  int32_t position;  // of the first token
  int32_t accepted;  // of the guesses that the row's last span ended with
  int32_t drafted;   // how many of the last tokens are guesses
} RowSpan;

// Python finds the members of an enum by their names.
typedef enum { FLOAT32, FLOAT16, BFLOAT16, PAIRS, FP8, INT8, INT6, INT5, INT4, TABLE4 } Dtype;
typedef enum { SILU, GELU, GELU_TANH, SIGMOID } Activation;

// Activations, with one row for each token. An absent matrix is all zeros.
typedef struct {
  float* data;
  int64_t stride;
  int64_t width;
} Matrix;

// The paged weights of the resident adapters.
typedef struct {
  const void* storage;
  Dtype dtype;
  int64_t page_shift;         // log2 of the lines in a page
  const int32_t* page_table;  // [slots, slot_pages]
  int64_t slot_pages;
  const Entry* directory;  // [slots, modules]
  int64_t modules;
} Pool;

// Which adapter each token has. Counts are read from memory, so that one recording serves every step.
typedef struct {
  const int32_t* token_count;
  const int32_t* slots;
  const TokenTile* tiles;  // They end at the first that has no tokens.
  int64_t max_tiles;
  Pool pool;
} Segments;

// What turns quantized values into weights: see quantized.py. It is all zeros for a matrix of floats.
typedef struct {
  int64_t columns;
  int64_t group;
  const float* scales;   // [panels, groups, PANEL]
  const float* offsets;  // as `scales`, or null
  const int32_t* order;
  const float* table;  // for TABLE4: the 16 numbers that its values stand for
} Scaling;

// A BlockMatrix's scales or minimums. Absent ones are all zeros.
typedef struct {
  const void* data;  // [bands, groups, BAND]
  Dtype dtype;
  const void* units;  // [bands, chunks, BAND] float16 if the data are INT8, and otherwise null
} Factors;

// A quantized matrix for the integer products: see blocks.py. An absent one is all zeros.
typedef struct {
  const void* values;
  Dtype code;
  int64_t stream_planes;
  int64_t blocks;  // in a row
  int64_t group;
  int64_t groups;
  Factors scales;
  Factors minimums;
  const int32_t* order;
  const int8_t* table;
} BlockMatrix;

typedef struct {
  Matrix x;
  Matrix y;
  BlockMatrix blocks;  // in place of `weight` and what describes it
  const void* weight;  // [panels, inputs, PANEL]
  Dtype dtype;
  const float* bias;
  Scaling scaling;
  const float* steps;  // [panels, chunks, PANEL], for pairs of integers
  int64_t first_module;
  int64_t widths[MAX_SLICES];  // 0 after the last slice
  int64_t expert;              // of the stack that `first_module` is, or NO_EXPERT
  Segments segments;
} LinearCall;

// One matrix for each of this executor's experts.
typedef struct {
  const LinearCall* products;  // They have no x, y or segments.
  int64_t count;
} Stack;

// mixture.py describes these fields.
typedef struct {
  Matrix x;
  Matrix logits;
  Matrix y;
  Stack gate;
  Stack up;
  Stack down;
  int64_t first_expert;
  int64_t chosen;
  int64_t by_sigmoid;
  int64_t normalises;
  float eps;
  float scale;
  const float* choice_bias;  // or null
  float limit;               // 0 for no clamp
  float sharpness;
  Segments segments;
} MixtureCall;

typedef struct {
  BlockMatrix blocks;
  const int32_t* ids;
  int64_t count;
  Matrix y;
} LookUpCall;

typedef struct {
  Matrix residual;
  Matrix update;  // absent if a token has several runs
  Matrix y;
  const float* weight;
  const float* bias;
  double eps;
  int64_t width;  // A wider matrix has several runs of `width` in each token.
  int64_t module;  // or NO_MODULE
  Segments segments;
} NormCall;

typedef struct {
  Matrix x;
  Matrix multiplier;  // of the function's value, or absent
  Matrix y;
  Activation activation;
  const int32_t* token_count;
} ActivationCall;

typedef struct {
  Matrix x;
  Matrix factors;  // one column, or absent
  double factor;   // for every token, if there are no `factors`
  const int32_t* token_count;
} ScaleCall;

typedef struct {
  Matrix source;
  Matrix target;
  const int32_t* token_count;
} TransferCall;

typedef struct {
  Matrix bcx;
  Matrix y;
  float* state;  // [pages, kept, channels]
  int64_t page_stride;
  int64_t kept;
  const float* weight;  // [conv_width, channels]
  const float* bias;
  int64_t conv_width;
  int64_t module;
  const int32_t* rows;
  const int32_t* positions;
  const int32_t* page_table;  // [rows, row_pages]
  int64_t row_pages;
  Segments segments;
} ConvolutionCall;

typedef struct {
  Matrix x;
  Matrix y;
  float* state;  // [states, kept, channels]
  int64_t state_stride;
  const RowSpan* spans;  // They end at the first that has no tokens.
  int64_t max_spans;
  const int32_t* page_table;  // [rows, row_pages]
  int64_t row_pages;
  int64_t kept;
  const float* weight;  // [conv_width, channels]
  int64_t conv_width;
  int64_t module;
  Segments segments;
} CausalConvCall;

typedef struct {
  Matrix qkv;
  Matrix gates;
  Matrix y;
  float* state;  // [states, value_heads, head_stride], in delta_rule.cpp's layout
  int64_t state_stride;
  const RowSpan* spans;  // They end at the first that has no tokens.
  int64_t max_spans;
  const int32_t* page_table;  // [rows, row_pages]
  int64_t row_pages;
  int64_t head_stride;
  int64_t guess_size;
  int64_t key_heads;
  int64_t value_heads;
  int64_t key_dim;
  int64_t value_dim;
  const float* decay_log;
  int64_t decay_module;
  const float* step_bias;
  int64_t step_bias_module;
  Segments segments;
} DeltaRuleCall;

typedef struct {
  Matrix qkv;
  Matrix y;
  void* cache;  // in kv_cache.h's layout
  int64_t page_stride;
  int64_t stores;  // 0 if `qkv` has only queries
  Dtype dtype;
  const float* kv_scales;  // [2, kv_heads], or null
  Matrix rope;
  int64_t heads;
  int64_t kv_heads;
  int64_t head_dim;
  double scale;
  double softcap;      // 0 for none
  const float* sinks;  // [heads], or null
  int64_t behind;
  int64_t ahead;
  const QueryBlock* blocks;  // They end at the first that has no tokens.
  int64_t max_blocks;
  const int32_t* page_table;  // [rows, row_pages]
  int64_t row_pages;
} AttentionCall;

typedef struct {
  float inverse_temperature;  // 0 for greedy
  float top_p;
  float log_min_p;
} DrawFloats;

typedef struct {
  uint32_t top_k;  // 0 for all
  uint32_t key[2];
} DrawIntegers;

typedef struct {
  Matrix logits;
  int64_t count;
  const DrawFloats* floats;
  const DrawIntegers* integers;
  int32_t* tokens;
} SampleCall;

// The kernels, which interface.py describes. Each takes one struct, so that all are recorded alike.
void linear(const LinearCall* call);
void mix_experts(const MixtureCall* call);
void look_up_rows(const LookUpCall* call);
void add_norm(const NormCall* call);
void activate(const ActivationCall* call);
void scale(const ScaleCall* call);
void add(const TransferCall* call);
void copy(const TransferCall* call);
void short_conv(const ConvolutionCall* call);
void causal_conv(const CausalConvCall* call);
void delta_rule(const DeltaRuleCall* call);
void attention(const AttentionCall* call);
void sample(const SampleCall* call);

typedef void (*Kernel)(const void* call);

typedef struct {
  Kernel kernel;
  const void* call;
} RecordedCall;

// Runs a whole forward pass in one call from Python.
void replay(const RecordedCall* calls, int64_t count);

// Starts the thread pool. Later calls do nothing. `processors` has one for each thread to stay on, or is null.
void start_threads(int64_t count, const int32_t* processors);

// The library is built once for each of these. They are listed slowest first.
typedef enum { PORTABLE, NEON_DOTPROD, AVX2, AVX_VNNI, AVX512, AVX512_VNNI, AVX512_BF16 } Build;

// Whether a build suits this processor. Only the portable build is asked.
int suits_processor(Build build);
