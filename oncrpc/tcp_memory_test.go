package oncrpc

import (
	"context"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

const replySize = 64 << 10

// unreadReplies has each client make 128 calls and read nothing. It returns how many
// replies the handler has built by then, and checks that reading brings all.
func unreadReplies(t *testing.T, server *TCPServer, clients int, build func(*Reply)) (held int32) {
	var built atomic.Int32
	server.Handler = HandlerFunc(func(_ context.Context, _ *Request, reply *Reply) error {
		build(reply)
		built.Add(1)
		return nil
	})
	server.whileOpen(func() {})
	defer server.Close()
	var peers []rawPeer
	for range clients {
		near, far := net.Pipe() // it has no buffer to take replies
		server.admit(far)
		peers = append(peers, newRawPeer(t, near))
		for xid := range uint32(defaultMaxCalls) {
			peers[len(peers)-1].send(callMessage(&Call{}, xid))
		}
	}
	for held == 0 || held != built.Load() {
		held = built.Load()
		time.Sleep(100 * time.Millisecond)
	}
	var reading sync.WaitGroup
	for _, peer := range peers {
		reading.Go(func() {
			for range defaultMaxCalls {
				if size := len(peer.receive()); size < replySize {
					t.Errorf("a reply has %d bytes", size)
				}
			}
		})
	}
	reading.Wait()
	return held
}

func TestUnreadRepliesAreBounded(t *testing.T) {
	shared, pause := make([]byte, replySize), func() { time.Sleep(time.Millisecond) }
	for name, test := range map[string]struct {
		clients int
		build   func(*Reply)
		most    int32
	}{
		"buffers":         {1, func(r *Reply) { r.Bulk(r.Buffer(replySize)) }, 5},
		"slow handlers":   {1, func(r *Reply) { pause(); r.Bulk(r.Buffer(replySize)) }, 5},
		"a second buffer": {1, func(r *Reply) { r.Buffer(replySize / 2); pause(); r.Bulk(r.Buffer(replySize)) }, 5},
		"many clients":    {12, func(r *Reply) { r.Bulk(r.Buffer(replySize)) }, 33},
		// These count only when they are complete, so those that run at once come on top.
		"the handler's own memory": {1, func(r *Reply) { r.Bulk(shared) }, defaultMaxCalls / 2},
	} {
		if held := unreadReplies(t, &TCPServer{MaxBuffered: 32 * replySize}, test.clients, test.build); held > test.most {
			t.Errorf("%s: %d replies were held, want at most %d", name, held, test.most)
		}
	}
}
