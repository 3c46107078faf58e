//go:build linux

package faults

import (
	"bytes"
	"context"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/oncrpc"
)

// The one procedure takes a call's number, the sizes of the results, plain data
// and a bulk item. It returns plain data and a bulk item.
const (
	program   = 0x20000fa1
	procedure = 1
)

// sizes are the bytes of each part of a call and its reply.
type sizes [4]int

const (
	plainArg = iota
	bulkArg
	plainResult
	bulkResult
)

const (
	maxBulk  = 96 << 10
	maxPlain = 12 << 10
)

// shapes cover every form that a call and a reply have. A call takes between
// half of each size and all of it.
var shapes = [...]struct {
	name string
	most sizes
}{
	{"inline", sizes{plainArg: 200, bulkArg: 200, plainResult: 200, bulkResult: 200}},
	{"Read chunk", sizes{plainArg: 40, bulkArg: maxBulk}},
	{"Write chunk", sizes{plainResult: 40, bulkResult: maxBulk}},
	{"long call", sizes{plainArg: maxPlain}},
	{"long reply", sizes{plainResult: maxPlain}},
	{"all chunks", sizes{maxPlain, maxBulk / 4, maxPlain, maxBulk / 4}},
}

const offsets = 65521 // a prime, so that neighbouring calls share no offset

var pattern = sync.OnceValue(func() []byte {
	data := make([]byte, offsets+maxBulk)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	return data
})

// content returns the bytes that one part of a call must have.
func content(id uint32, part, size int) []byte {
	return pattern()[(int(id)*len(sizes{})+part)*257%offsets:][:size]
}

// ServeRPC notes that a call ran, and checks its arguments.
func (j *journal) ServeRPC(_ context.Context, request *oncrpc.Request, reply *oncrpc.Reply) error {
	args := &request.Args
	id, size := args.Uint32(), sizes{}
	for part := range size {
		size[part] = int(min(args.Uint32(), maxBulk))
	}
	plain, bulk := args.Opaque(), args.Bulk()
	if args.Err() != nil || id > j.lastID.Load() ||
		!bytes.Equal(plain, content(id, plainArg, size[plainArg])) || !bytes.Equal(bulk, content(id, bulkArg, size[bulkArg])) {
		j.complain("call %d of sizes %v reached the server with wrong bytes (%v)", id, size, args.Err())
		return oncrpc.ErrGarbageArgs
	}
	j.calls[id].runs.Add(1)
	// So that replies overtake each other, and faults find calls that have run.
	if id%5 == 0 {
		time.Sleep(20 * time.Millisecond)
	}
	reply.Opaque(content(id, plainResult, size[plainResult]))
	reply.Bulk(content(id, bulkResult, size[bulkResult]))
	return nil
}
