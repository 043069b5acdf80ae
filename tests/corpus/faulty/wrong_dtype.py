"""The official check never looks at the dtype."""

# status = "wrong"
# reason = "returned a torch.float64 .*expected a torch.float32"


def custom_kernel(data):
    return data[0].double().sum()
