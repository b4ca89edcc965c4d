// usage: llama_logits FILE THREADS TOKEN...
// Writes llama.cpp's float32 logits after each token to standard output. Whatever affects them is at its default.

#include <cstdio>
#include <cstdlib>

#include "llama.h"

static void log_errors(ggml_log_level level, const char* text, void*) {
  if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

int main(int argc, char** argv) {
  const char* file = argv[1];
  const int threads = atoi(argv[2]);
  char** tokens = argv + 3;
  const int count = argc - 3;

  llama_log_set(log_errors, nullptr);
  llama_backend_init();
  llama_model* model = llama_model_load_from_file(file, llama_model_default_params());
  if (!model) return EXIT_FAILURE;

  llama_context_params settings = llama_context_default_params();
  settings.n_ctx = count;
  settings.n_threads = threads;
  settings.n_threads_batch = threads;
  llama_context* context = llama_init_from_model(model, settings);
  if (!context) return EXIT_FAILURE;

  llama_batch_ext* batch = llama_batch_ext_init(context);
  for (llama_pos at = 0; at < count; at++) {
    if (llama_batch_ext_add_token(batch, /*seq_id=*/0, atoi(tokens[at])) < 0) return EXIT_FAILURE;
    llama_batch_ext_set_pos(batch, at, &at);
    llama_batch_ext_set_output_logits(batch, at, true);
  }
  if (llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch)) return EXIT_FAILURE;

  const int vocab_size = llama_vocab_n_tokens(llama_model_get_vocab(model));
  for (int at = 0; at < count; at++) fwrite(llama_get_logits_ith(context, at), sizeof(float), vocab_size, stdout);
  return EXIT_SUCCESS;
}
