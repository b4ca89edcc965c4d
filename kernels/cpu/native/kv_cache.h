// The layout of the KV cache, which lets both of attention's products use panel_product.
//
// The cache is [pages, KV heads]. Each of these holds keys as [padded_dim, PAGE_TOKENS], which is one panel,
// and then values as [panels, PAGE_TOKENS, PANEL]. padded_dim is the head's size, rounded up to whole panels.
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
};

// The products fetch the cache a square at a time, between their own terms, so that reading and multiplying overlap.
constexpr int64_t SQUARE = PANEL * PAGE_TOKENS;

// The keys, as a right-hand side of panel_product. Each page is a panel.
template <class T>
struct Keys {
  const History<T>& history;
  int64_t end_page;  // No page is fetched from here on.

  static constexpr int64_t stride = PAGE_TOKENS;
  static constexpr int64_t PAGES_AHEAD = 4;  // as many as the widest tile has

  // Each square is a span, unless there is nothing to fetch between them.
  int64_t span_terms() const { return end_page > 0 ? PANEL : history.padded_dim; }
  int64_t spans() const { return end_page > 0 ? history.padded_dim / PANEL : 1; }
  int64_t length(int64_t span) const { return std::min(span_terms(), history.head_dim - span * PANEL); }

  const T* at(int64_t span, int64_t page) const {
    if (page + PAGES_AHEAD < end_page) {
      prefetch(history.keys(page + PAGES_AHEAD) + span * SQUARE, SQUARE * sizeof(T));
    }
    return history.keys(page) + span * SQUARE;
  }
};

// Some of the values, as a right-hand side of panel_product. Each page is a span.
// It stops at the last token: what lies beyond in a page is another request's, and may be NaN.
template <class T>
struct Values {
  const History<T>& history;
  int64_t first_page;
  int64_t tokens;
  int64_t end_page;  // as in Keys

  static constexpr int64_t stride = PANEL;
  static constexpr bool adds_to_output = true;
  static constexpr int64_t STRETCH_PAGES = 8;  // The most that it has. They stay in the L1 cache for every tile.

  int64_t spans() const { return ceil_div(tokens, PAGE_TOKENS); }
  int64_t length(int64_t span) const { return std::min<int64_t>(PAGE_TOKENS, tokens - span * PAGE_TOKENS); }

  const T* at(int64_t span, int64_t panel) const {
    const int64_t page = first_page + span;
    if (page + STRETCH_PAGES < end_page) {
      prefetch(history.values(page + STRETCH_PAGES) + panel * SQUARE, SQUARE * sizeof(T));
    }
    return history.values(page) + panel * SQUARE;
  }
};
