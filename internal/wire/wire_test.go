package wire

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"testing"

	"pgregory.net/rapid"
)

func words(values ...uint32) (message []byte) {
	for _, v := range values {
		message = binary.BigEndian.AppendUint32(message, v)
	}
	return message
}

var everyList = words(9, 1, 32, 0,
	1, 44, 0xa1, 5, 0, 0x1000, 0,
	1, 2, 0xb1, 6, 1, 0x2000, 0xb2, 7, 0, 0x3000, 1, 0, 0,
	1, 1, 0xc1, 8, 0, 0x4000)

func TestTheLayoutIsThatOfRFC8166(t *testing.T) {
	h := Header{
		XID: 9, Version: 1, Credits: 32,
		Reads:  []ReadSegment{{44, Segment{0xa1, 5, 0x1000}}},
		Writes: []Chunk{{{0xb1, 6, 1<<32 | 0x2000}, {0xb2, 7, 0x3000}}, {}},
		Reply:  Chunk{{0xc1, 8, 0x4000}}, HasReply: true,
	}
	if got := h.Append(nil); !bytes.Equal(got, everyList) {
		t.Fatalf("got %x", got)
	}
	if got := BeginPlain(make([]byte, 0, MinLen), 9, 32); !bytes.Equal(got, words(9, 1, 32, 0, 0, 0, 0)) {
		t.Fatalf("got %x", got)
	}
}

func TestAnyHeaderComesBackAndEveryCutOfItFails(t *testing.T) {
	segment := rapid.Make[Segment]()
	chunk := rapid.Custom(func(t *rapid.T) Chunk { return rapid.SliceOfN(segment, 0, 5).Draw(t, "segments") })
	var parsed Header // reused, as a connection does
	rapid.Check(t, func(t *rapid.T) {
		h := Header{
			XID: rapid.Uint32().Draw(t, "xid"), Version: Version, Credits: rapid.Uint32().Draw(t, "credits"),
			Type:   rapid.SampledFrom([]Type{Message, NoMessage}).Draw(t, "type"),
			Reads:  rapid.SliceOfN(rapid.Make[ReadSegment](), 0, 5).Draw(t, "reads"),
			Writes: rapid.SliceOfN(chunk, 0, 4).Draw(t, "writes"), HasReply: rapid.Bool().Draw(t, "has reply"),
		}
		if h.HasReply {
			h.Reply = chunk.Draw(t, "reply")
		}
		message := h.Append(make([]byte, 0, rapid.SampledFrom([]int{0, 1024}).Draw(t, "room")))
		for n := range message {
			if _, err := parsed.Parse(message[:n]); err == nil {
				t.Fatalf("the first %d of %d bytes parsed", n, len(message))
			}
		}
		payload, err := parsed.Parse(append(message, "rest"...))
		if err != nil || string(payload) != "rest" || len(message) != h.Len() || fmt.Sprint(parsed) != fmt.Sprint(h) {
			t.Fatalf("%v came back as %v, %q, %v", h, parsed, payload, err)
		}
	})
}

func TestBadHeadersGiveTheirOwnErrors(t *testing.T) {
	tooManyChunks := Header{Version: Version, Writes: make([]Chunk, MaxWriteChunks+1)}
	tooManySegments := Header{Version: Version, Reads: make([]ReadSegment, MaxSegments), HasReply: true, Reply: Chunk{{}}}
	for _, test := range []struct {
		message []byte
		want    error
	}{
		{words(1, 1, 1, 4, 2), nil},
		{words(1, 1, 1, 4, 1, 1, 1), nil},
		{words(1, 1, 1, 4, 1, 1), ErrMalformed},
		{words(1, 1, 1, 4, 3), ErrMalformed},
		{words(1, 1, 1, 0, 0, 0), ErrShort},
		{words(1, 2, 1, 0, 0, 0, 0), ErrVersion},
		{words(1, 1, 1, 2, 0, 0, 0), ErrType},
		{words(1, 1, 1, 0, 2, 0, 0), ErrMalformed},
		{words(1, 1, 1, 0, 0, 0, 1, 1<<32-1), ErrMalformed},
		{tooManyChunks.Append(nil), ErrLimit},
		{tooManySegments.Append(nil), ErrLimit},
	} {
		if _, err := new(Header).Parse(test.message); !errors.Is(err, test.want) {
			t.Errorf("%.40x gave %v; want %v", test.message, err, test.want)
		}
	}
}

func FuzzHeader(f *testing.F) {
	f.Add(everyList)
	f.Add(words(1, 1, 1, 0, 0, 1, 1, 0xb1, 6, 1, 0x2000, 0, 0))
	f.Add(words(1, 1, 1, 4, 1, 1, 1))
	f.Add(BeginPlain(make([]byte, 0, MinLen), 1, 1))
	f.Fuzz(func(t *testing.T, message []byte) {
		var h Header
		// The short cuts are taken only once there is room.
		for _, room := range []int{0, len(message)} {
			payload, err := h.Parse(message)
			if err == nil && !bytes.Equal(append(h.Append(make([]byte, 0, room)), payload...), message) {
				t.Fatalf("%x parsed as %+v, which is other bytes", message, h)
			}
		}
		if segments := len(h.Reads) + len(h.Reply); segments > len(message)/SegmentLen+2 {
			t.Fatalf("%d bytes made %d segments", len(message), segments)
		}
	})
}

func TestHello(t *testing.T) {
	const linuxClient = "\xf6\xab\x0e\x18\x01\x01\x03\x03"
	usual, none := Hello{RemoteInvalidation: true, SendSize: 4096, RecvSize: 4096}, Hello{RemoteInvalidation: false, SendSize: 1024, RecvSize: 1024}
	if string(usual.Bytes()) != linuxClient {
		t.Fatalf("got %x", usual.Bytes())
	}
	for data, want := range map[string]Hello{
		linuxClient + "\x00\x00\x00":       usual,
		"other" + linuxClient:              usual,
		"\xf6\xab\x0e\x18\x01\xfe\xff\x00": {SendSize: 256 << 10, RecvSize: 1024},
		linuxClient + "VRB1\x08\x00":       {RemoteInvalidation: true, SendSize: 4096, RecvSize: 4096, Control: true, Grant: 8},
		linuxClient + "VRB1":               usual,
		"\xf6\xab\x0e\x18\x02\x01\x03\x03": none,
		linuxClient[:7]:                    none,
		"":                                 none,
	} {
		if got := ParseHello([]byte(data)); got != want {
			t.Errorf("%x gave %+v; want %+v", data, got, want)
		}
	}
}

func FuzzHello(f *testing.F) {
	f.Add(Hello{RemoteInvalidation: true, SendSize: 4096, RecvSize: 1024}.Bytes())
	f.Fuzz(func(t *testing.T, data []byte) {
		h := ParseHello(data)
		if h.SendSize < InlineUnit || h.RecvSize < InlineUnit || ParseHello(h.Bytes()) != h {
			t.Fatalf("%x gave %+v", data, h)
		}
	})
}
