"""Qwen3's layers in the operators that vllm-ascend's modules call. Attention and the quantised
products take no part in any fusion, so operators of this file stand for them."""

import torch


@torch.library.custom_op("stack::attend", mutates_args=("out",))
def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor) -> None:
    out.copy_(q * (k + v).mean(-1, keepdim=True))


@torch.library.custom_op("stack::product", mutates_args=())
def product(q: torch.Tensor, scale: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return (q.float() @ weight.float().t()).to(weight.dtype) / 64


attend.register_fake(lambda *_: None)
product.register_fake(lambda q, _, weight: weight.new_empty(q.shape[0], weight.shape[0]))


class Layers(torch.nn.Module):
    """The quantiser is "none", "static", "dynamic" or "mx". `own_kernels` is vllm-ascend's
    enable_custom_op. `chunks` is for its releases that call maybe_chunk_residual before each
    norm."""

    def __init__(
        self, count=2, quantiser="none", tp=1, bias=False, own_kernels=True, chunks=False,
        eps=1e-6, hidden=5120, heads=64, kv_heads=8, head=128,
    ):  # fmt: skip
        super().__init__()
        self.quantiser, self.tp, self.eps, self.head = quantiser, tp, eps, head
        self.own_kernels, self.chunks = own_kernels, chunks
        self.widths = [count * head // tp for count in (heads, kv_heads, kv_heads)]
        q_width, inner = self.widths[0], 4 * hidden // tp
        shapes = dict(
            qkv=(sum(self.widths), hidden), o=(hidden, q_width), up=(inner, hidden),
            down=(hidden, inner), q_norm=(head,), k_norm=(head,), first=(hidden,), second=(hidden,),
        )  # fmt: skip

        def weight(*shape):
            drawn = torch.randn(shape) / (shape[-1] ** 0.5 if len(shape) > 1 else 1)
            return torch.nn.Parameter(drawn.bfloat16(), requires_grad=False)

        self.layers = torch.nn.ModuleList(
            torch.nn.ParameterDict({name: weight(*shape) for name, shape in shapes.items()})
            for _ in range(count)
        )
        self.last, self.cache = weight(hidden), weight(4096, head)
        self.bias = weight(hidden) if bias else None
        self.scale, self.inverse, self.offset = (
            torch.nn.Parameter(torch.full((hidden,), each).bfloat16(), requires_grad=False)
            for each in (1 / 16, 16.0, 0.0)
        )

    def add_norm(self, x, residual, weight):
        if self.chunks:
            residual = torch.ops.vllm.maybe_chunk_residual(x, residual)
        if self.own_kernels:
            own = torch.ops._C_ascend.npu_add_rms_norm_bias
            return own(x, residual, weight, self.bias, self.eps)[::2]
        return torch.ops.npu.npu_add_rms_norm(x, residual, weight, self.eps)[::2]

    def columns(self, x, weight):
        if self.quantiser == "static":
            q = torch.ops.vllm.quantize(x, self.scale, self.inverse, self.offset)
            return product(q, self.scale, weight)
        if self.quantiser == "dynamic":
            return product(*torch.ops.npu.npu_dynamic_quant(x), weight)
        if self.quantiser == "mx":
            return product(*torch.ops.npu.npu_dynamic_mx_quant(x, dst_type=24), weight)
        return torch.ops.vllm.unquantized_gemm(x, weight, None)

    def rows(self, x, weight):
        partial = torch.ops.vllm.unquantized_gemm(x, weight, None)
        return torch.ops.vllm.all_reduce(partial, "tp:0") if self.tp > 1 else partial

    def head_norm(self, x, weight):
        heads = x.view(*x.shape[:-1], x.shape[-1] // self.head, self.head)
        return torch.ops.npu.npu_rms_norm(heads, weight, self.eps)[0].view(x.shape)

    def forward(self, x, positions):
        residual = None
        for layer in self.layers:
            if residual is None:
                x, residual = torch.ops.npu.npu_rms_norm(x, layer["first"], self.eps)[0], x
            else:
                x, residual = self.add_norm(x, residual, layer["first"])
            q, k, v = self.columns(x, layer["qkv"]).split(self.widths, dim=-1)
            q, k = self.head_norm(q, layer["q_norm"]), self.head_norm(k, layer["k_norm"])
            q, k = torch.ops.vllm.npu_rotary_embedding(
                positions, q, k, self.cache, self.head, self.head, True
            )
            attended = torch.empty_like(q)
            attend(q, k, v, attended)
            x, residual = self.add_norm(self.rows(attended, layer["o"]), residual, layer["second"])
            x = self.rows(torch.relu(self.columns(x, layer["up"])), layer["down"])
        return self.add_norm(x, residual, self.last)[0]
