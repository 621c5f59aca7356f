#pragma once

#include "adapters/adapter.h"
#include "adapters/factors.h"

// Adapters that change the vocabulary: by resizing the embedding and the head, which they then hold
// whole among their saved modules, or by replacing single tokens' rows.
namespace graft {

/// `model` with the vocabulary that `adapter`, which may be null, was trained with. Run, train and
/// export an adapter on this. Throws InputError if the model cannot be resized.
ModelWeights model_for(const AdapterData* adapter, const ModelWeights& model);

/// For a server, whose slots have the model's sizes: if the adapter resizes the vocabulary, its
/// pairs on the embedding and the head are added to its own copies of those.
AdapterData with_resized_ends_merged(AdapterData adapter, const ModelWeights& model);

/// The embedding or head `module` with `rows` rows. New ones are the mean of the old, as in
/// transformers' `resize_token_embeddings`.
StoredTensor resized_rows(const ModelWeights& model, ModuleId module, Index rows,
                          FactorStore& store);

/// PEFT's `trainable_token_indices` for one embedding or the head.
struct ReplacedRows {
  ModuleId module = 0;
  std::vector<Index> tokens;
  StoredTensor values;  // [tokens, width]
};

/// Adds `rows` to an adapter that has no pair on their module: as a pair of one rank for each token
/// or, if there are many, as a module that is saved whole.
void replace_rows(AdapterData& adapter, const ReplacedRows& rows, const ModelWeights& model,
                  FactorStore& store);

}  // namespace graft
