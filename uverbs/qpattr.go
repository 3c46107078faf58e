package uverbs

import "strings"

// QPState is the state of a queue pair.
type QPState uint8

// The states, with the kernel's values. A connection goes through the first
// four in order.
const (
	StateReset QPState = iota
	StateInit          // receives may be posted
	StateRTR           // ready to receive
	StateRTS           // ready to send
	StateSQD           // sends are held back; not on mlx5
	StateSQE           // a send failed on UC or UD; receiving goes on
	StateError         // every request completes with StatusFlushed
)

func (s QPState) String() string {
	return nameOf([]string{"RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERROR"}, "state", s)
}

// MigrationState tells whether a queue pair may fall over to its AltPath.
type MigrationState uint8

// The states of path migration, with the kernel's values.
const (
	Migrated MigrationState = iota
	MigrationRearm
	MigrationArmed
)

// QPAttr holds the attributes of a queue pair. [QP.Modify] reads those that its
// mask names.
type QPAttr struct {
	State QPState
	// CurrentState tells the device which state to assume.
	CurrentState QPState
	// NotifyDrained asks for EventSendQueueDrained on the way to StateSQD.
	NotifyDrained bool
	// Draining is set by Query while sends from before StateSQD are under way.
	Draining bool

	// Access is what the peer may do: RemoteRead, RemoteWrite, RemoteAtomic.
	Access    Access
	PKeyIndex int
	Port      int
	// QKey is what datagrams to a UD queue pair must carry.
	QKey uint32

	Path AHAttr
	// PathMTU is 256, 512, 1024, 2048 or 4096 bytes, and the same on both sides.
	PathMTU   int
	DestQPNum uint32
	// RecvPSN is the peer's SendPSN. Both have 24 bits.
	RecvPSN, SendPSN uint32

	// InitiatorDepth is the most reads and atomics that we have under way, and
	// ResponderResources the most that we serve at once. Zero allows none.
	InitiatorDepth, ResponderResources int
	// Timeout is the wait for an acknowledgement: 4.096 µs << Timeout, up to
	// 31. Zero waits forever. It is tried again Retries times, up to 7.
	Timeout, Retries uint8
	// MinRNRTimer is how long the peer must wait when we have no receive posted,
	// from 1 (10 µs) through 12 (640 µs) to 31 (492 ms); zero is 655 ms. We try
	// again RNRRetries times when the peer has none, and 7 is forever.
	MinRNRTimer, RNRRetries uint8

	// AltPath is where traffic moves when Path fails. AttrAltPath names these three.
	AltPath      AHAttr
	AltPKeyIndex int
	AltTimeout   uint8
	Migration    MigrationState
}

// QPAttrMask is a set of fields of QPAttr, with the kernel's bits.
type QPAttrMask uint32

// Each is named after its field.
const (
	AttrState QPAttrMask = 1 << iota
	AttrCurrentState
	AttrNotifyDrained
	AttrAccess
	AttrPKeyIndex
	AttrPort
	AttrQKey
	AttrPath
	AttrPathMTU
	AttrTimeout
	AttrRetries
	AttrRNRRetries
	AttrRecvPSN
	AttrInitiatorDepth
	AttrAltPath
	AttrMinRNRTimer
	AttrSendPSN
	AttrResponderResources
	AttrMigration
	_ // resizing, which no transition allows
	AttrDestQPNum
)

var attrNames = []string{
	"State", "CurrentState", "NotifyDrained", "Access", "PKeyIndex", "Port", "QKey", "Path", "PathMTU", "Timeout", "Retries",
	"RNRRetries", "RecvPSN", "InitiatorDepth", "AltPath", "MinRNRTimer", "SendPSN", "ResponderResources", "Migration", "", "DestQPNum",
}

// String lists the fields.
func (m QPAttrMask) String() string {
	var names []string
	for bit := uint8(0); m>>bit != 0; bit++ {
		if m>>bit&1 != 0 {
			names = append(names, nameOf(attrNames, "bit", bit))
		}
	}
	return strings.Join(names, ", ")
}
