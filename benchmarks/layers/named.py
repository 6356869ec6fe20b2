"""Layers at the sizes that real models give them."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as attend

from benchmarks.layers.layer import Layer, case, half, ids, layer, single

LAYERS: dict[str, Callable[[], Layer]] = {
    "embedding_bag": lambda: layer(
        nn.EmbeddingBag(100_000, 128, mode="sum"), ids(100_000, 2048, 8)
    ),
    "embedding_bag_offsets": lambda: layer(
        nn.EmbeddingBag(100_000, 64), ids(100_000, 40960), torch.arange(0, 40960, 20)
    ),
    "attention_head_512": lambda: case(attend, *(half(1, 1, 4096, 512) for _ in range(3))),
    "attention_head_40": lambda: case(attend, *(half(2, 8, 4096, 40) for _ in range(3))),
    "attention_one_query": lambda: case(
        lambda q, k, v: attend(q, k, v, enable_gqa=True),
        half(1, 32, 1, 128),
        half(1, 8, 16384, 128),
        half(1, 8, 16384, 128),
    ),
    "attention_float32": lambda: case(attend, *(single(8, 12, 1024, 64) for _ in range(3))),
    "attention_small_windows": lambda: case(attend, *(half(2048, 3, 49, 32) for _ in range(3))),
    "attention_with_weights": lambda: case(
        lambda m, x: m(x, x, x), nn.MultiheadAttention(512, 8, batch_first=True), half(16, 512, 512)
    ),
    "lstm_long": lambda: case(
        lambda m, x: m(x)[0], nn.LSTM(256, 256, 1, batch_first=True), half(16, 200, 256)
    ),
    "gru_wide": lambda: case(
        lambda m, x: m(x)[0], nn.GRU(1024, 1024, batch_first=True), half(64, 40, 1024)
    ),
    "conv1d_long_filter": lambda: layer(
        nn.Conv1d(768, 768, 128, padding=64, groups=16), half(1, 768, 499)
    ),
    "conv1d_dilated": lambda: layer(
        nn.Conv1d(64, 64, 11, dilation=5, padding=25), half(1, 64, 100_000)
    ),
    "conv1d_transposed": lambda: layer(nn.ConvTranspose1d(512, 256, 16, 8, 4), half(1, 512, 800)),
    "conv2d_transposed": lambda: layer(
        nn.ConvTranspose2d(256, 128, 3, 2, 1, 1), half(8, 256, 64, 64)
    ),
    "conv3d_narrow": lambda: layer(nn.Conv3d(32, 32, 3, padding=1), half(1, 32, 96, 96, 96)),
    "conv3d_depthwise": lambda: layer(
        nn.Conv3d(96, 96, 3, padding=1, groups=96), half(2, 96, 16, 56, 56)
    ),
    "depthwise_31": lambda: layer(
        nn.Conv2d(128, 128, 31, padding=15, groups=128), half(8, 128, 56, 56)
    ),
    "depthwise_odd_channels": lambda: layer(
        nn.Conv2d(58, 58, 3, padding=1, groups=58), half(32, 58, 56, 56)
    ),
    "conv_groups_of_4": lambda: layer(
        nn.Conv2d(128, 128, 3, padding=1, groups=32), half(32, 128, 56, 56)
    ),
    "conv_4k_image": lambda: layer(nn.Conv2d(3, 3, 5, padding=2), half(1, 3, 2160, 3840)),
    "conv_reflect": lambda: layer(
        nn.Conv2d(256, 256, 3, padding=1, padding_mode="reflect"), half(4, 256, 128, 128)
    ),
    "linear_odd_vocabulary": lambda: layer(nn.Linear(768, 50257, bias=False), half(2048, 768)),
    "linear_float64": lambda: layer(nn.Linear(2048, 2048), single(2048, 2048).double()),
    "bmm_tiny": lambda: case(torch.bmm, single(500_000, 3, 3), single(500_000, 3, 3)),
    "bmm_interaction": lambda: case(lambda x: x @ x.mT, half(4096, 27, 128)),
    "bilinear": lambda: layer(nn.Bilinear(256, 256, 64), half(1024, 256), half(1024, 256)),
    "einsum_triangle": lambda: case(
        lambda a, b: torch.einsum("ikc,jkc->ijc", a, b), half(384, 384, 128), half(384, 384, 128)
    ),
    "cdist": lambda: case(torch.cdist, single(8, 2048, 3), single(8, 2048, 3)),
    "cdist_l1": lambda: case(
        lambda a, b: torch.cdist(a, b, p=1), single(2048, 256), single(2048, 256)
    ),
    "topk_vocabulary": lambda: case(lambda x: x.topk(50)[0], single(16, 128256)),
    "topk_neighbours": lambda: case(lambda x: x.topk(20)[0], single(8, 2048, 2048)),
    "topk_router": lambda: case(lambda x: x.topk(8)[0], single(8192, 128)),
    "sort_long": lambda: case(lambda x: x.sort()[0], single(4_000_000)),
    "median": lambda: case(lambda x: x.median(-1)[0], single(4096, 1025)),
    "argmax_classes": lambda: case(lambda x: x.argmax(1), half(1, 150, 1024, 1024)),
    "cumsum_rows": lambda: case(lambda x: x.cumsum(-1), single(16, 128256)),
    "cumsum_down": lambda: case(lambda x: x.cumsum(1), single(8, 2048, 1024)),
    "searchsorted": lambda: case(
        torch.searchsorted, single(4096, 192).sort()[0], single(4096, 128)
    ),
    "bucketize": lambda: case(torch.bucketize, single(1_000_000), single(1024).sort()[0]),
    "scatter_add_graph": lambda: case(
        lambda x, a, b: torch.zeros_like(x).index_add_(0, b, x[a]),
        single(100_000, 128),
        ids(100_000, 1_000_000),
        ids(100_000, 1_000_000),
    ),
    "scatter_max_graph": lambda: case(
        lambda x, i: x.new_zeros(20_000, 64).scatter_reduce(
            0, i[:, None].expand(-1, 64), x, "amax"
        ),
        single(500_000, 64),
        ids(20_000, 500_000),
    ),
    "index_copy_rows": lambda: case(
        lambda x, i, y: x.index_copy(0, i, y),
        half(65536, 1024),
        torch.randperm(65536)[:16384],
        half(16384, 1024),
    ),
    "one_hot_sum": lambda: case(lambda i: F.one_hot(i, 1000).sum(0), ids(1000, 100_000)),
    "grid_sample": lambda: case(
        lambda x, g: F.grid_sample(x, g, align_corners=False),
        single(8, 64, 256, 256),
        single(8, 256, 256, 2).tanh(),
    ),
    "grid_sample_3d": lambda: case(
        lambda x, g: F.grid_sample(x, g, align_corners=False),
        single(1, 32, 16, 64, 64),
        single(1, 16, 64, 64, 3).tanh(),
    ),
    "resize_bicubic": lambda: case(
        lambda x: F.interpolate(x, (1080, 1920), mode="bicubic"), single(4, 3, 540, 960)
    ),
    "resize_antialias": lambda: case(
        lambda x: F.interpolate(x, (224, 224), mode="bilinear", antialias=True),
        single(8, 3, 1080, 1920),
    ),
    "resize_trilinear": lambda: case(
        lambda x: F.interpolate(x, scale_factor=2.0, mode="trilinear"), half(1, 32, 48, 48, 48)
    ),
    "adaptive_pool_uneven": lambda: layer(nn.AdaptiveAvgPool2d(6), half(4, 2048, 65, 65)),
    "max_pool_13": lambda: layer(nn.MaxPool2d(13, 1, 6), half(16, 512, 40, 40)),
    "max_pool_indices": lambda: case(
        lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), (2, 2)),
        half(8, 64, 256, 256),
    ),
    "unfold_fold": lambda: case(
        lambda x: F.fold(
            F.unfold(x, 7, padding=3, stride=3) * 2, (120, 216), 7, padding=3, stride=3
        ),
        half(8, 40, 120, 216),
    ),
    "pixel_shuffle": lambda: layer(nn.PixelShuffle(4), half(1, 48, 540, 960)),
    "instance_norm_3d": lambda: layer(
        nn.InstanceNorm3d(32, affine=True), half(1, 32, 128, 128, 128)
    ),
    "local_response_norm": lambda: layer(nn.LocalResponseNorm(5), half(64, 96, 55, 55)),
    "softmax_channels": lambda: case(lambda x: x.softmax(1), half(4, 19, 1024, 1024)),
    "log_softmax_vocabulary": lambda: case(lambda x: x.log_softmax(-1), half(1024, 50257)),
    "stft_1024": lambda: case(
        lambda x, w: torch.stft(x, 1024, 256, window=w, return_complex=True).abs(),
        single(16, 160_000),
        torch.hann_window(1024),
    ),
    "fft2_filter": lambda: case(
        lambda x: torch.fft.irfft2(torch.fft.rfft2(x) * 0.5), single(8, 32, 256, 256)
    ),
    "concat_many": lambda: case(
        lambda x: torch.cat([x[i].roll(i, 0) for i in range(100)], 1), half(100, 4096, 24)
    ),
    "cost_volume": lambda: case(
        lambda a, b: torch.stack([(a * F.pad(b, (d, 0))[..., :240]).mean(1) for d in range(48)], 1),
        half(1, 64, 136, 240),
        half(1, 64, 136, 240),
    ),
    "repeat_interleave": lambda: case(lambda x: x.repeat_interleave(4, 1), half(8, 8, 4096, 128)),
    "triangular_mask": lambda: case(lambda x: x.tril().softmax(-1), half(8, 2048, 2048)),
}
