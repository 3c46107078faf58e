// Package dnstest gives names addresses of a test's choice. No packet leaves the process.
package dnstest

import (
	"context"
	"encoding/binary"
	"io"
	"net"
	"net/netip"
	"testing"
)

// Resolve makes every name stand for the IPv4 addresses that answer returns, in that
// order, until the test ends.
func Resolve(t testing.TB, answer func() []netip.Addr) {
	usual := net.DefaultResolver
	t.Cleanup(func() { net.DefaultResolver = usual })
	net.DefaultResolver = &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
		near, far := net.Pipe()
		go serve(far, answer)
		return near, nil
	}}
}

func serve(conn net.Conn, answer func() []netip.Addr) {
	defer func() { _ = conn.Close() }()
	var size uint16
	_ = binary.Read(conn, binary.BigEndian, &size) // an empty query ends it below
	query := make([]byte, size)
	if _, err := io.ReadFull(conn, query); err != nil || size == 0 {
		return
	}
	const headerLen, answerCount, typeA = 12, 7, 1
	nameEnd := headerLen
	for query[nameEnd] != 0 {
		nameEnd += int(query[nameEnd]) + 1
	}
	reply := append([]byte{query[0], query[1], 0x85, 0x80, 0, 1, 0, 0, 0, 0, 0, 0}, query[headerLen:nameEnd+5]...)
	if query[nameEnd+2] == typeA {
		for _, addr := range answer() {
			reply[answerCount]++
			reply = append(append(reply, 0xc0, headerLen, 0, typeA, 0, 1, 0, 0, 0, 0, 0, 4), addr.AsSlice()...)
		}
	}
	_, _ = conn.Write(append(binary.BigEndian.AppendUint16(nil, uint16(len(reply))), reply...))
}
