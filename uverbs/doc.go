// Package uverbs is RDMA verbs in pure Go: devices, protection domains, memory
// regions and windows, completion queues, and RC, UC and UD queue pairs. It
// drives ConnectX adapters (mlx5) and Soft-RoCE (rxe) through the kernel's own
// interface, with no C library.
//
// # Ownership
//
// A [CQ] and the queue pairs that complete on it have one owner at a time, and
// no lock: posting, polling and waiting belong to that owner, and allocate
// nothing. Everything else, [CQ.Wake], [QP.Fail] and every Close included, is
// safe from any goroutine.
//
// The memory that a request names belongs to the device from the post until
// the request, or a later one on the same queue, completes.
//
// # Closing
//
// Close an object before those that it was made from: windows, then queue
// pairs, regions and queues, then the protection domain. The wrong order gives
// [ErrBusy] and changes nothing. [Device.Close] destroys whatever is left. Any
// use of a closed object, a second Close too, gives [ErrClosed].
package uverbs
