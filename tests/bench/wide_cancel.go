package main

import (
	"context"
	"errors"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/oncrpc"
)

// compareCancel sets a call that is cancelled once its handler runs beside one that is
// answered. Client and server are in this process.
func (r wideRig) compareCancel(compare func(comparison) error) error {
	const blocks = 1
	cancels := make(chan context.CancelFunc, 1)
	server, err := serve(oncrpc.HandlerFunc(func(ctx context.Context, request *oncrpc.Request, _ *oncrpc.Reply) error {
		if request.Procedure == blocks {
			(<-cancels)()
			<-ctx.Done()
		}
		return ctx.Err()
	}))
	if err != nil {
		return err
	}
	defer server.Close()
	r.address = server.Addr().String()
	call := func(arena *frwr.Arena) *oncrpc.Call { return &oncrpc.Call{Buffers: [][]byte{arena.Alloc(300_000)}} }

	cancelled := func() (figure float64, err error) {
		arena := frwr.NewArena()
		defer arena.Close()
		call := call(arena)
		clients, err := r.dial(1, call)
		defer func() { err = errors.Join(err, closeAll(clients)) }()
		if err != nil {
			return 0, err
		}
		call.Procedure = blocks
		return timeLoops(r.span, func() (int, error) {
			ctx, cancel := context.WithCancel(context.Background())
			cancels <- cancel
			if err := clients[0].Call(ctx, call); !errors.Is(err, context.Canceled) {
				return 1, errors.Join(errors.New("the call was not cancelled"), err)
			}
			return 1, nil
		})
	}
	return compare(comparison{name: "cancelled, with a chunk", unit: "µs", operations: 1, ours: cancelled, peers: []peer{
		{"answered", r.measurement(load{connections: 1, callers: 1, call: call}), 0}}})
}
