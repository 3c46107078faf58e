package rpcrdma

import (
	"bytes"
	"slices"
	"testing"

	"github.com/verbena-rdma/verbena/oncrpc"
)

func TestNFS3NamesItsBulkItemsAndUnsafeProcedures(t *testing.T) {
	var once, arguments, results []uint32
	for number := range uint32(30) {
		p := NFS3(&oncrpc.Request{Program: 100003, Version: 3, Procedure: number})
		for list, has := range map[*[]uint32]bool{&once: p.Once, &arguments: p.Argument != nil, &results: p.Result != nil} {
			if has {
				*list = append(*list, number)
			}
		}
		for _, other := range []oncrpc.Request{{Program: 100003, Version: 4}, {Program: 100005, Version: 3}, {Program: 100227, Version: 3}} {
			other.Procedure = number
			setACL := other.Program == 100227 && number == 2
			if p := NFS3(&other); p.Once != setACL || p.Argument != nil || p.Result != nil {
				t.Errorf("procedure %d of program %d, version %d, is %+v", number, other.Program, other.Version, p)
			}
		}
	}
	if !slices.Equal(once, []uint32{2, 7, 8, 9, 10, 11, 12, 13, 14, 15}) || !slices.Equal(arguments, []uint32{7, 10}) || !slices.Equal(results, []uint32{5, 6}) {
		t.Errorf("%v run once, %v have a bulk argument and %v a bulk result", once, arguments, results)
	}
}

func encodeWords(values ...uint32) []byte {
	var e oncrpc.Encoder
	for _, value := range values {
		e.Uint32(value)
	}
	return e.Bytes()
}

func TestNFS3FindsNoItemInAWrappedBody(t *testing.T) {
	for service, want := range map[uint32]bool{1: true, 2: false, 3: false} {
		credential := oncrpc.Auth{Flavor: 6, Body: encodeWords(1, 0, 77, service, 0)}
		p := NFS3(&oncrpc.Request{Program: 100003, Version: 3, Procedure: 6, Credential: credential})
		if got := p.Result != nil; got != want {
			t.Errorf("with GSS service %d, that READ has a bulk item is %v", service, got)
		}
	}
}

// Whatever the bytes, the parts must add up to the message again.
func FuzzNFS3(f *testing.F) {
	call := func(procedure uint32, args ...uint32) []byte {
		return append(encodeWords(1, 0, 2, 100003, 3, procedure, 0, 0, 0, 0), encodeWords(args...)...)
	}
	success := encodeWords(1, 1, 0, 0, 0, 0)
	f.Add(call(6), slices.Concat(success, encodeWords(0, 1), make([]byte, 84), encodeWords(3, 1, 3, 0x61626300)))
	f.Add(call(5), slices.Concat(success, encodeWords(0, 0, 4, 0x61626364, 9)))
	f.Add(call(6), slices.Concat(success, encodeWords(0, 0, 0, 0, 0xffffffff)))
	f.Add(call(7, 4, 9, 0, 0, 1, 2, 1, 0x61000000), success)
	f.Add(call(10, 4, 9, 1, 0x61000000, 1, 0o777, 0, 0, 1, 0, 0, 2, 0, 0, 1, 2, 0x61620000), success)
	f.Fuzz(func(t *testing.T, call, reply []byte) {
		var request oncrpc.Request
		request.Parse(call)
		p := NFS3(&request)
		if offset := p.argumentOffset(call, &request.Args); offset != len(call) {
			var d oncrpc.Decoder
			if d.Reset(call[offset-4:]); offset%4 != 0 || d.Opaque() == nil {
				t.Fatalf("no item starts at %d of %x", offset, call)
			}
		}
		head, item, tail, found := p.splitReply(reply, &request.Args)
		joined := head
		if found {
			// Padding is the one thing that RDMA does not carry.
			padding := reply[len(head)+4+len(item):][:len(oncrpc.Padding(len(item)))]
			joined = slices.Concat(head, encodeWords(uint32(len(item))), item, padding, tail)
		}
		if !bytes.Equal(joined, reply) {
			t.Fatalf("%x became %x", reply, joined)
		}
	})
}
