package rpcrdma

import "github.com/verbena-rdma/verbena/oncrpc"

// Binding tells a [StreamListener] what it must know of a call's procedure. It
// is a program's upper-layer binding (RFC 8166, section 6). It runs for many
// calls at once, may run twice for one, and must neither change nor keep call.
type Binding func(call *oncrpc.Request) Procedure

// Procedure is the answer of a [Binding]. The zero value has no bulk item, and
// may run twice.
type Procedure struct {
	// Once says that running the call twice would do harm. Its reply is then
	// kept, and given to a client that sends the call again.
	Once bool
	// Argument and Result, if set, read up to the length word of the bulk item
	// among the arguments or results, and report whether there is one.
	//
	// A result goes to the client's Write chunk. An argument comes whole in any
	// case; one that is found begins a Read of its own.
	Argument, Result func(*oncrpc.Decoder) bool
}

// findItem returns where a bulk item's length word is in message, of which d
// reads the end. d is then past the item.
func findItem(message []byte, d *oncrpc.Decoder, seek func(*oncrpc.Decoder) bool) (offset int, data []byte, found bool) {
	if !seek(d) {
		return 0, nil, false
	}
	offset = len(message) - len(d.Rest())
	data = d.Opaque()
	return offset, data, d.Err() == nil && offset%4 == 0
}

// argumentOffset returns where a call's bulk data starts, or else its length.
func (p *Procedure) argumentOffset(call []byte, args *oncrpc.Decoder) int {
	if p.Argument != nil {
		if offset, _, found := findItem(call, args, p.Argument); found {
			return offset + 4
		}
	}
	return len(call)
}

// splitReply cuts a reply around its bulk item, with the item's length word and
// padding. With no item, or one that is cut short, head is all of it. d is scratch.
func (p *Procedure) splitReply(reply []byte, d *oncrpc.Decoder) (head, item, tail []byte, found bool) {
	if p.Result != nil {
		const accepted, success = 0, 0
		d.Reset(reply)
		d.Uint64()                                         // the XID and the direction
		status, _, _ := d.Uint32(), d.Uint32(), d.Opaque() // and the verifier
		if status == accepted && d.Uint32() == success && d.Err() == nil {
			if offset, item, found := findItem(reply, d, p.Result); found {
				return reply[:offset], item, d.Rest(), true
			}
		}
	}
	return reply, nil, nil, false
}
