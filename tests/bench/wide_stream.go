package main

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"

	"github.com/verbena-rdma/verbena/frwr"
	"github.com/verbena-rdma/verbena/oncrpc"
	"github.com/verbena-rdma/verbena/rpcrdma"
)

// nfs3Work is a procedure of NFS version 3, and the data that it moves.
type nfs3Work struct {
	name          string
	procedure     uint32
	read, written int
}

func (r wideRig) compareStream(compare func(comparison) error) error {
	for _, w := range []nfs3Work{{"GETATTR", 1, 0, 0}, {"READ 1 MiB", 6, 1 << 20, 0}, {"WRITE 1 MiB", 7, 0, 1 << 20}} {
		if err := w.compare(compare, r); err != nil {
			return err
		}
	}
	return nil
}

// compare sets the stream adapter beside a handler that answers the same.
func (w nfs3Work) compare(compare func(comparison) error, r wideRig) (err error) {
	arena := frwr.NewArena()
	defer arena.Close()
	data := arena.Alloc(w.read)
	encode := func(results *oncrpc.Encoder) {
		// Success, no attributes, the count, and the end of the file.
		for _, word := range [...]int{0, 0, w.read, 1} {
			results.Uint32(uint32(word))
		}
		results.Bulk(data)
	}
	plain, err := serve(oncrpc.HandlerFunc(func(_ context.Context, _ *oncrpc.Request, reply *oncrpc.Reply) error {
		encode(&reply.Encoder)
		return nil
	}))
	if err != nil {
		return err
	}
	defer plain.Close()
	listener, err := rpcrdma.ListenStream(context.Background(), guestHost+":0", rpcrdma.NFS3, nil)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, listener.Shutdown(context.Background())) }()
	var reply oncrpc.Reply
	encode(&reply.Encoder)
	go answerAll(listener, reply.AppendTo(reply.AppendHeader(nil, 0)))

	l := load{connections: 1, callers: 1, call: w.call}
	return compare(comparison{name: "stream, " + w.name, unit: "µs", operations: 1, ours: wideRig{listener.Addr().String(), r.span}.measurement(l), peers: []peer{
		{"a plain handler", wideRig{plain.Addr().String(), r.span}.measurement(l), 0}}})
}

func (w nfs3Work) call(arena *frwr.Arena) *oncrpc.Call {
	call := &oncrpc.Call{Program: 100003, Version: 3, Procedure: w.procedure}
	if w.read > 0 {
		call.Buffers = [][]byte{arena.Alloc(w.read)}
	}
	if w.written > 0 {
		const fileSync = 2
		call.Args.Opaque([]byte("handle"))
		call.Args.Uint64(0)
		call.Args.Uint32(uint32(w.written))
		call.Args.Uint32(fileSync)
		call.Args.Bulk(arena.Alloc(w.written))
	}
	return call
}

// answerAll is the least that a server behind the adapter can do: it reads each
// call into one buffer, and writes one prepared reply.
func answerAll(listener net.Listener, reply []byte) {
	const markLen, xidLen, lastFragment = 4, 4, 1 << 31
	for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
		go func() {
			defer conn.Close()
			record := append(binary.BigEndian.AppendUint32(nil, lastFragment|uint32(len(reply))), reply...)
			call := make([]byte, 2<<20)
			for err := error(nil); err == nil; {
				if _, err = io.ReadFull(conn, call[:markLen]); err == nil {
					_, err = io.ReadFull(conn, call[:binary.BigEndian.Uint32(call)&^lastFragment])
				}
				if copy(record[markLen:][:xidLen], call); err == nil {
					_, err = conn.Write(record)
				}
			}
		}()
	}
}
