"""HunyuanImage-3.0: one decoder with a mixture of experts, which writes and then draws."""
