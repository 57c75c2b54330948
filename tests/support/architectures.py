"""Small versions of the catalog's architectures with random weights, exported with the publishers' settings."""

import torch
from torch import nn
from torch.nn import functional

from streamguard.encoders.onnx_io.export import trace_encoder


class ResidualBlock(nn.Module):
    def __init__(self, in_channels, out_channels, stride):
        super().__init__()
        self.residual = nn.Sequential(
            *(nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False), nn.BatchNorm2d(out_channels), nn.ReLU()),
            *(nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False), nn.BatchNorm2d(out_channels)),
        )
        self.shortcut = (
            nn.Identity()
            if stride == 1
            else nn.Sequential(nn.Conv2d(in_channels, out_channels, 1, stride), nn.BatchNorm2d(out_channels))
        )

    def forward(self, x):
        return (self.residual(x) + self.shortcut(x)).relu()


class ResNet34(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        layers, in_channels = [nn.Conv2d(1, width, 3, 1, 1), nn.BatchNorm2d(width), nn.ReLU()], width
        for stage, block_count in enumerate((3, 4, 6, 3)):
            for block in range(block_count):
                layers.append(ResidualBlock(in_channels, width << stage, 2 if stage and not block else 1))
                in_channels = width << stage
        self.layers, self.head = nn.Sequential(*layers), nn.Linear(2 * 10 * in_channels, 256, bias=False)

    def forward(self, features):
        feature_maps = self.layers(features.permute(0, 2, 1).unsqueeze(1))
        return self.head(
            torch.cat([feature_maps.mean(-1).flatten(1), (feature_maps.var(-1) + 1e-7).sqrt().flatten(1)], 1)
        )


def make_conv_block(in_channels, out_channels, kernel_size=1, dilation=1):
    return nn.Sequential(
        nn.Conv1d(in_channels, out_channels, kernel_size, 1, dilation * (kernel_size // 2), dilation),
        nn.ReLU(),
        nn.BatchNorm1d(out_channels),
    )


class SqueezeExciteRes2(nn.Module):
    def __init__(self, width, dilation):
        super().__init__()
        self.input_conv, self.output_conv = make_conv_block(width, width), make_conv_block(width, width)
        self.scale_convs = nn.ModuleList(make_conv_block(width // 8, width // 8, 3, dilation) for _ in range(7))
        self.excitation = nn.Sequential(nn.Linear(width, 16), nn.ReLU(), nn.Linear(16, width), nn.Sigmoid())

    def forward(self, x):
        parts, previous = list(self.input_conv(x).split(x.shape[1] // 8, 1)), 0
        for index, scale_conv in enumerate(self.scale_convs):
            parts[index] = previous = scale_conv(parts[index] + previous)
        y = self.output_conv(torch.cat(parts, 1))
        return x + y * self.excitation(y.mean(2)).unsqueeze(2)


class Ecapa(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.stem, self.aggregation = make_conv_block(80, width, 5), nn.Conv1d(3 * width, 3 * width, 1)
        self.blocks = nn.ModuleList(SqueezeExciteRes2(width, dilation) for dilation in (2, 3, 4))
        self.attention = nn.Sequential(
            nn.Conv1d(9 * width, 16, 1), nn.Tanh(), nn.Conv1d(16, 3 * width, 1), nn.Softmax(2)
        )
        self.head = nn.Sequential(nn.BatchNorm1d(6 * width), nn.Linear(6 * width, 192))

    def forward(self, features):
        outputs = [self.stem(features.permute(0, 2, 1))]
        for block in self.blocks:
            outputs.append(block(outputs[-1]))
        x = functional.relu(self.aggregation(torch.cat(outputs[1:], 1)))
        context = [x.mean(-1, True).expand_as(x), (x.var(-1, keepdim=True) + 1e-7).sqrt().expand_as(x)]
        weights = self.attention(torch.cat([x, *context], 1))
        mean = (weights * x).sum(2)
        return self.head(torch.cat([mean, ((weights * x**2).sum(2) - mean**2).clamp(min=1e-7).sqrt()], 1))


class WavLM(nn.Module):
    def __init__(self):
        from transformers import WavLMConfig, WavLMForXVector

        super().__init__()
        small_sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
        config = WavLMConfig(**small_sizes, conv_dim=(16,) * 7, tdnn_dim=(16,) * 5, use_weighted_layer_sum=True)
        self.model = WavLMForXVector(config)

    def forward(self, waveforms):
        return self.model(waveforms).embeddings


# Catalog name: (module class, example input shape, input and output names, opset).
ARCHITECTURES = {
    "resnet34": (ResNet34, (1, 200, 80), ("feats", "embs"), 14),
    "ecapa": (Ecapa, (1, 200, 80), ("feats", "embs"), 14),
    "wavlm": (WavLM, (1, 16_000), ("input_values", "embeddings"), 14),
}


def export_random_graph(name):
    """Return the serialized ONNX model of `ARCHITECTURES[name]`."""
    module_class, input_shape, tensor_names, opset = ARCHITECTURES[name]
    torch.manual_seed(0)
    model = trace_encoder(module_class().eval(), torch.randn(input_shape), tensor_names, opset, {0: "batch", 1: "time"})
    return model.SerializeToString()
