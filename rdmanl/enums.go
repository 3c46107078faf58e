package rdmanl

import "strconv"

// name looks a value up in the names that the rdma tool prints.
func name[T ~uint8](value T, names ...string) string {
	if int(value) < len(names) && names[value] != "" {
		return names[value]
	}
	return "UNKNOWN(" + strconv.Itoa(int(value)) + ")"
}

// NodeType is the kind of a device.
type NodeType uint8

// The node types of devices that have verbs.
const (
	NodeChannelAdapter NodeType = iota + 1 // InfiniBand and RoCE
	NodeSwitch
	NodeRouter
	NodeRNIC // iWARP
)

func (t NodeType) String() string {
	return name(t, "", "ca", "switch", "router", "rnic", "usnic", "usnic_udp", "unspecified")
}

// PortState is the logical state of a port.
type PortState uint8

// Only an active port carries data.
const (
	PortDown PortState = iota + 1
	PortInit
	PortArmed
	PortActive
	PortActiveDefer
)

func (s PortState) String() string {
	return name(s, "NOP", "DOWN", "INIT", "ARMED", "ACTIVE", "ACTIVE_DEFER")
}

// PhysicalState is the state of a port's link.
type PhysicalState uint8

// The physical states, as the kernel's enum ib_port_phys_state numbers them.
const (
	LinkSleep PhysicalState = iota + 1
	LinkPolling
	LinkDisabled
	LinkTraining
	LinkUp
	LinkErrorRecovery
	LinkTest
)

func (s PhysicalState) String() string {
	return name(s, "NOP", "SLEEP", "POLLING", "DISABLED", "TRAINING", "LINK_UP", "LINK_ERROR_RECOVER", "PHY_TEST")
}

// QPType is the transport of a queue pair.
type QPType uint8

// The types that a port's management agents and most programs use.
const (
	TypeSMI QPType = iota
	TypeGSI
	TypeRC
	TypeUC
	TypeUD

	typeDriver QPType = 0xff
)

func (t QPType) String() string {
	if t == typeDriver {
		return "DRIVER"
	}
	return name(t, "SMI", "GSI", "RC", "UC", "UD", "RAW_IPV6", "RAW_ETHERTYPE", "", "RAW_PACKET", "XRC_INI", "XRC_TGT")
}

// QPState is the state of a queue pair.
type QPState uint8

// The states of a queue pair.
const (
	QPReset QPState = iota
	QPInit
	QPReadyToReceive
	QPReadyToSend
	QPSendDrained
	QPSendError
	QPError
)

func (s QPState) String() string {
	return name(s, "RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR")
}

// MigrationState tells whether a queue pair has an alternate path.
type MigrationState uint8

func (s MigrationState) String() string { return name(s, "MIGRATED", "REARM", "ARMED") }

// CMState is the state of a connection manager's identifier.
type CMState uint8

// The states in which an identifier rests.
const (
	CMConnect CMState = 5
	CMListen  CMState = 8
)

func (s CMState) String() string {
	return name(s, "IDLE", "ADDR_QUERY", "ADDR_RESOLVED", "ROUTE_QUERY", "ROUTE_RESOLVED", "CONNECT",
		"DISCONNECT", "ADDR_BOUND", "LISTEN", "DEVICE_REMOVAL", "DESTROYING")
}

// SRQType is the kind of a shared receive queue.
type SRQType uint8

func (t SRQType) String() string { return name(t, "BASIC", "XRC", "TM") }

// PollContext is where the kernel polls a completion queue of its own.
type PollContext uint8

func (p PollContext) String() string {
	return name(p, "SOFTIRQ", "WORKQUEUE", "UNBOUND_WORKQUEUE", "DIRECT")
}
