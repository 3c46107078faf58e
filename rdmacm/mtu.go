package rdmacm

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math/bits"
	"strconv"
	"time"

	"github.com/verbena-rdma/verbena/internal/abi"
)

// On RoCE a path has the MTU of the dialler's interface, and the kernel that accepts it
// does not look at its own. Small messages then arrive, and large ones never do.
//
// So a listener refuses such a request, and names its MTU in the private data. A Verbena
// dialler asks again with that.

// mtuRefusal is followed by the MTU in decimal.
const mtuRefusal = "verbena: the largest MTU here is "

// mtuBytes and mtuCode convert enum ib_mtu, in which 1 stands for 256 bytes.
func mtuBytes(code uint32) int { return 128 << code }
func mtuCode(size int) uint8   { return uint8(bits.Len(uint(size / 256))) }

func isMTU(size int) bool { return size >= 256 && size <= 4096 && bits.OnesCount(uint(size)) == 1 }

// portMTU is what a port had at some time.
type portMTU struct {
	port, mtu int
	at        time.Time
}

// mtuFor returns a port's MTU. Asking costs firmware commands, so an answer that is
// large enough serves for a while.
func (d *device) mtuFor(path Path) (int, error) {
	if last := d.lastMTU.Load(); last != nil && last.port == path.Port && last.mtu >= path.MTU && time.Since(last.at) < checkInterval {
		return last.mtu, nil
	}
	port, err := d.Port(path.Port)
	d.lastMTU.Store(&portMTU{path.Port, port.ActiveMTU, time.Now()})
	return port.ActiveMTU, err
}

func (c *Conn) refuseLargerMTU() error {
	own, err := c.device.mtuFor(c.path)
	if err != nil || own >= c.path.MTU {
		return err
	}
	_ = c.Reject(strconv.AppendInt([]byte(mtuRefusal), int64(own), 10)) // Close refuses too
	return fmt.Errorf("%s asked for an MTU of %d, and %s has %d; a Verbena peer asks again with that, and any other needs the same MTU on both interfaces",
		c.remote, c.path.MTU, c.path.Device, own)
}

// peerMTU returns the MTU that a refusal names, or zero.
func peerMTU(err error) int {
	refusal, ok := errors.AsType[*RejectError](err)
	if !ok {
		return 0
	}
	digits, ok := bytes.CutPrefix(bytes.TrimRight(refusal.PrivateData, "\x00"), []byte(mtuRefusal))
	if mtu, _ := strconv.Atoi(string(digits)); ok && isMTU(mtu) {
		return mtu
	}
	return 0
}

// withMTU returns a path as the kernel takes one: in the wire form of InfiniBand's
// subnet administration.
func withMTU(path *abi.IbUserPathRec, mtu int) *abi.IbPathRecData {
	const serviceIDLen, reversible, exactly = 8, 0x80, 2 << 6
	data := &abi.IbPathRecData{Flags: abi.IB_PATH_GMP | abi.IB_PATH_PRIMARY | abi.IB_PATH_BIDIRECTIONAL}
	// The kernel has left the LIDs, the flow label and the partition big-endian.
	b := append(append(abi.Bytes(&data.PathRec)[:serviceIDLen], path.Dgid[:]...), path.Sgid[:]...)
	b = append(append(b, abi.Bytes(&path.Dlid)...), abi.Bytes(&path.Slid)...)
	b = binary.BigEndian.AppendUint32(b, binary.BigEndian.Uint32(abi.Bytes(&path.FlowLabel))<<8|uint32(path.HopLimit))
	b = append(append(b, path.TrafficClass, reversible), abi.Bytes(&path.Pkey)...)
	copy(b[len(b):cap(b)], []byte{0, path.Sl, exactly | mtuCode(mtu), exactly | path.Rate, exactly | path.PacketLifeTime})
	return data
}
