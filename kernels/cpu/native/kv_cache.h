// The layout of the KV cache, which lets both of attention's products use panel_product.
//
// The cache is [pages, KV heads]. Each of these holds keys as [padded_dim, PAGE_TOKENS], which is one panel,
// and then values as [PAGE_TOKENS, padded_dim]. padded_dim is the head's size, rounded up to whole panels.
#pragma once

#include <algorithm>

#include "cache_lines.h"

static_assert(PAGE_TOKENS == PANEL);

// One row's pages of one KV head. T is the type of the cache's values.
template <class T>
struct History {
  const int32_t* pages;
  int64_t head_dim;
  int64_t padded_dim;
  int64_t page_stride;
  T* head_in_page_zero;

  History(const AttentionCall& call, int row, int64_t kv_head)
      : pages(call.page_table + row * call.row_pages),
        head_dim(call.head_dim),
        padded_dim(round_up(head_dim, PANEL)),
        page_stride(call.page_stride),
        head_in_page_zero(static_cast<T*>(call.cache) + kv_head * head_size()) {}

  int64_t head_size() const { return 2 * PAGE_TOKENS * padded_dim; }
  T* keys(int64_t page) const { return head_in_page_zero + pages[page] * page_stride; }
  T* values(int64_t page) const { return keys(page) + PAGE_TOKENS * padded_dim; }
  void fetch(int64_t page) const { prefetch(keys(page), head_size() * sizeof(T)); }
};

// The keys, as a right-hand side of panel_product. Each page is a panel.
template <class T>
struct Keys {
  const History<T>& history;

  static constexpr int64_t stride = PAGE_TOKENS;

  static constexpr int64_t spans() { return 1; }
  int64_t length(int64_t) const { return history.head_dim; }
  const T* at(int64_t, int64_t page) const { return history.keys(page); }
};

// Some of the values, as a right-hand side of panel_product. Each page is a span.
// It stops at the last token: what lies beyond in a page is another request's, and may be NaN.
template <class T>
struct Values {
  const History<T>& history;
  int64_t first_page;
  int64_t tokens;
  int64_t stride;

  static constexpr bool adds_to_output = true;

  int64_t spans() const { return ceil_div(tokens, PAGE_TOKENS); }
  int64_t length(int64_t page) const { return std::min<int64_t>(PAGE_TOKENS, tokens - page * PAGE_TOKENS); }
  const T* at(int64_t page, int64_t panel) const { return history.values(first_page + page) + panel * PANEL; }
};
