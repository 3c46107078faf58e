package mlx5

// On ordinary memory amd64 keeps stores in order, and loads before all that
// follows them. Go's compiler keeps stores in order too, and moves no load
// above the atomic one of an entry's owner.

// fenceStores lets the adapter see earlier stores before later ones.
func fenceStores() {}

// fenceLoads finishes earlier loads before later loads and stores.
func fenceLoads() {}
