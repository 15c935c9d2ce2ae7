/* The page of a paged KV cache, which the operator, its kernel and the generator share. */
#ifndef TW_BASE_PAGING_H
#define TW_BASE_PAGING_H

enum { TW_PAGE_TOKENS = 64 };

#endif
