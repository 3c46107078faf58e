package explore

import (
	"bytes"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/oncrpc"
)

const (
	program        = 0x2000_0e00
	largestPart    = 300 << 10
	longestHandler = time.Second
)

// noise is where every part of every call and reply takes its bytes from.
var noise = sync.OnceValue(func() []byte {
	b := make([]byte, largestPart+1<<16)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
})

// message is the contents of a call or of a reply.
type message struct {
	inline []byte
	bulk   [][]byte
}

// anyBytes favours the sizes at which a message changes its form.
func anyBytes(r *rand.Rand, small bool) []byte {
	var size int
	switch n := r.IntN(100); {
	case small || n < 30:
		size = r.IntN(100)
	case n < 60:
		size = pick(r, 1<<10, 4<<10) - r.IntN(128) + 8
	case n < 98:
		size = r.IntN(20 << 10)
	default:
		size = r.IntN(largestPart)
	}
	return noise()[r.IntN(1<<16):][:size]
}

func anyMessage(r *rand.Rand, small bool) (m message) {
	m.inline = anyBytes(r, small || !oneIn(r, 3))
	for range pick(r, 0, 0, 1, 1, 2) {
		m.bulk = append(m.bulk, anyBytes(r, small))
	}
	return m
}

func (m *message) matches(d *oncrpc.Decoder) bool {
	same := bytes.Equal(d.Opaque(), m.inline)
	for _, item := range m.bulk {
		same = same && bytes.Equal(d.Bulk(), item)
	}
	return same && d.Err() == nil && len(d.Rest()) == 0
}
