"""Single layers beside eager PyTorch. None may be slower in an engine.

python -m benchmarks.layers --output benchmarks/results/layers.json
python -m benchmarks.layers topk_router lstm_long
python -m benchmarks.layers --sweep 4
"""
