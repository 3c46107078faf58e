package mlx5

import (
	"encoding/binary"
	"math/bits"
	"math/rand/v2"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/provider"
	"github.com/verbena-rdma/verbena/uverbs/work"
)

// A datagram's address vector fills the block that its control segment begins.
const (
	datagramSegments = segmentsPerBlock
	vectorSize       = blockSize - segmentSize

	// The Q_Key is at 0, and the queue pair at 8.
	vectorRateAndSL = 12
	vectorPathBits  = 13
	vectorLID       = 14 // on RoCE v2, the UDP source port
	vectorMAC       = 20
	vectorClass     = 26
	vectorHopLimit  = 27
	vectorFlow      = 28
	vectorGID       = 32

	vectorExtended = 1 << 31 // with the QP: the vector has all 48 bytes
	vectorHasGRH   = 1 << 30 // with the flow label; reserved on RoCE
	flowLabelBits  = 20
	pathBitsMask   = 0x7f
)

// AH is an address handle. It does not change, and is safe for concurrent use.
type AH struct {
	gate    provider.Gate
	context *context
	mtu     uint64
	vector  [vectorSize / segmentSize]segment
}

// Gate stands before every send to this address.
func (a *AH) Gate() *provider.Gate { return &a.gate }

// CreateAH has the kernel check the address and, on RoCE, find the peer's MAC.
func (c *context) CreateAH(spec provider.AHSpec, create provider.Command) (provider.AH, error) {
	var response abi.Mlx5IbCreateAhResp
	if err := create(nil, abi.Bytes(&response)); err != nil {
		return nil, err
	}
	a := &AH{context: c, mtu: uint64(spec.MTU)}
	v := abi.Bytes(&a.vector)
	label := spec.FlowLabel % (1 << flowLabelBits)
	flow := uint32(spec.SGIDIndex)<<flowLabelBits | label
	v[vectorRateAndSL] = rateCodes[spec.StaticRate] << 4
	if spec.Ethernet {
		v[vectorRateAndSL] |= spec.SL & 7 << 1
		copy(v[vectorMAC:], response.Dmac[:])
		if spec.RoCEv2 {
			binary.BigEndian.PutUint16(v[vectorLID:], sourcePort(label))
		}
	} else {
		v[vectorRateAndSL] |= spec.SL & 15
		v[vectorPathBits] = spec.PathBits & pathBitsMask
		binary.BigEndian.PutUint16(v[vectorLID:], spec.DLID)
		flow |= vectorHasGRH
	}
	if spec.Global {
		v[vectorClass], v[vectorHopLimit] = spec.TrafficClass, spec.HopLimit
		binary.BigEndian.PutUint32(v[vectorFlow:], flow)
		copy(v[vectorGID:], spec.DGID[:])
	}
	return a, nil
}

// sourcePort folds a flow label into the dynamic ports, which spreads flows
// over a network's paths. A flow with no label gets a port at random.
func sourcePort(label uint32) uint16 {
	const firstPort, portBits = 0xc000, 14
	if label == 0 {
		label = rand.Uint32N(1 << portBits)
	}
	return uint16(firstPort | (label%(1<<portBits) ^ label>>portBits))
}

// rateCodes turns an ib_rate into the adapter's code for it or the next that it
// has. Code 0 sets no limit.
var rateCodes = map[uint8]uint8{
	2: 7, 3: 8, 4: 9, 5: 10, 6: 11, 7: 12, 8: 13, 9: 14, 10: 15, // 2.5 to 120 Gb/s
	11: 11, 12: 13, 13: 15, 15: 9, 16: 15, 19: 9, 20: 13, // 14, 56, 112, 25, 100, 28 and 50
}

// write puts the vector after a control segment, in whole words, which the
// doorbell's copy can read back without a stall.
func (a *AH) write(first *block, to *work.Destination) {
	first[1][0] = uint64(bits.ReverseBytes32(to.QKey))
	first[1][1] = a.vector[0][1] | uint64(bits.ReverseBytes32(to.QPNum|vectorExtended))
	first[2] = a.vector[1]
	first[3] = a.vector[2]
}
