// The calls to libtorch that tch does not bind. They go through its dispatcher, so they link
// without its CUDA half.

#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/_flash_attention_forward.h>

#include <string>

extern "C" void zwerm_disable_cudnn_attention() { at::globalContext().setSDPUseCuDNN(false); }

// Returns a new tensor, or else null and sets `error`, which lasts until the thread's next call.
// A `window` of 0 is none.
extern "C" at::Tensor *zwerm_flash_attention(const at::Tensor *queries, const at::Tensor *keys,
                                             const at::Tensor *values, double scale, int64_t window,
                                             const char **error) {
    thread_local std::string message;
    try {
        std::optional<int64_t> before, after;
        if (window > 0) {
            before = window - 1;
            after = 0;
        }
        auto results = at::_flash_attention_forward(
            *queries, *keys, *values, std::nullopt, std::nullopt, queries->size(1), keys->size(1),
            /*dropout_p=*/0.0, /*is_causal=*/true, /*return_debug_mask=*/false, scale, before, after);
        return new at::Tensor(std::move(std::get<0>(results)));
    } catch (const std::exception &failure) {
        message = failure.what();
        *error = message.c_str();
        return nullptr;
    }
}
