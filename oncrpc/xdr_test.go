package oncrpc

import (
	"bytes"
	"io"
	"testing"

	"pgregory.net/rapid"

	"github.com/verbena-rdma/verbena/internal/testing/must"
)

// The file of RFC 4506, section 7.
func TestEncodingOfTheRFCsExample(t *testing.T) {
	var e Encoder
	e.String("sillyprog")
	e.Uint32(2)
	e.String("lisp")
	e.String("john")
	e.Opaque([]byte("(quit)"))
	want := "\x00\x00\x00\x09sillyprog\x00\x00\x00" + "\x00\x00\x00\x02" + "\x00\x00\x00\x04lisp" + "\x00\x00\x00\x04john" + "\x00\x00\x00\x06(quit)\x00\x00"
	if string(e.Bytes()) != want {
		t.Errorf("got %q, want %q", e.Bytes(), want)
	}
}

func TestXDRRoundTrip(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var (
			e      Encoder
			d      Decoder
			checks []func() bool
		)
		for _, kind := range rapid.SliceOf(rapid.IntRange(0, 6)).Draw(t, "kinds") {
			n, p := rapid.Uint64().Draw(t, "number"), rapid.SliceOf(rapid.Byte()).Draw(t, "bytes")
			forms := []struct {
				put func()
				get func() bool
			}{
				{func() { e.Uint32(uint32(n)) }, func() bool { return d.Uint32() == uint32(n) }},
				{func() { e.Uint64(n) }, func() bool { return d.Uint64() == n }},
				{func() { e.Bool(n%2 == 0) }, func() bool { return d.Bool() == (n%2 == 0) }},
				{func() { e.FixedOpaque(p) }, func() bool { return bytes.Equal(d.FixedOpaque(len(p)), p) }},
				{func() { e.Opaque(p) }, func() bool { return bytes.Equal(d.Opaque(), p) }},
				{func() { e.String(string(p)) }, func() bool { return d.Text() == string(p) }},
				{func() { e.Bulk(p) }, func() bool { return bytes.Equal(d.Bulk(), p) }},
			}
			forms[kind].put()
			checks = append(checks, forms[kind].get)
		}
		xdr := e.AppendTo(nil)
		if len(xdr) != e.Len() || len(xdr)%unit != 0 {
			t.Fatalf("%d bytes, and Len is %d", len(xdr), e.Len())
		}
		d.Reset(xdr)
		for i, check := range checks {
			if !check() {
				t.Fatalf("item %d differs", i)
			}
		}
		if d.Err() != nil || len(d.Rest()) != 0 {
			t.Fatalf("error %v, %d bytes left", d.Err(), len(d.Rest()))
		}
		if len(xdr) > 0 {
			d.Reset(xdr[:rapid.IntRange(0, len(xdr)-1).Draw(t, "cut")])
			for _, check := range checks {
				check()
			}
			if d.Err() == nil {
				t.Fatal("XDR that is cut short decodes")
			}
		}
	})
}

func TestDecoderRefusesImpossibleValues(t *testing.T) {
	for name, read := range map[string]func(*Decoder){
		"boolean": func(d *Decoder) { d.Bool() },
		"count":   func(d *Decoder) { d.Count(1) },
		"opaque":  func(d *Decoder) { d.Opaque() },
	} {
		t.Run(name, func(t *testing.T) {
			var d Decoder
			d.Reset(words(0xffffffff, 1))
			read(&d)
			must.Match(t, d.Err(), ErrBadXDR)
			if d.Uint32() != 0 {
				t.Error("a decoder that has failed reads on")
			}
		})
	}
}

func TestOtherLibrariesCanWriteAndRead(t *testing.T) {
	var (
		e Encoder
		d Decoder
	)
	must.Value(e.Write(words(1, 2)))
	d.Reset(e.Bytes())
	if got := must.Value(io.ReadAll(&d)); !bytes.Equal(got, words(1, 2)) {
		t.Errorf("read %x", got)
	}
}

func TestBulkResults(t *testing.T) {
	for _, test := range []struct {
		name    string
		results []byte
		placed  []int
		want    string // empty for an error
	}{
		{"inline", append(words(5), "hello\x00\x00\x00"...), nil, "hello"},
		{"placed", words(5), []int{5}, "there"},
		{"placed with its padding", words(5), []int{8}, "there"},
		{"placed too little", words(5), []int{4}, ""},
		{"placed too much", words(3), []int{8}, ""},
		{"larger than the buffer", append(words(12), "hello, world"...), nil, ""},
	} {
		call := Call{Buffers: [][]byte{[]byte("there...")}}
		call.SetReply(append(words(1, 1, 0, 0, 0, 0), test.results...), test.placed)
		if got := call.Results.Bulk(); string(got) != test.want || (call.Results.Err() != nil) != (test.want == "") {
			t.Errorf("%s: got %q, %v; want %q", test.name, got, call.Results.Err(), test.want)
		}
	}
}
