package mlx5

// Go's atomics order only the inner shareable domain, and the adapter lies
// outside it.

// fenceStores lets the adapter see earlier stores before later ones.
func fenceStores()

// fenceLoads finishes earlier loads before later loads and stores.
func fenceLoads()
